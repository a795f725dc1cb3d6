"""Make any scenario one that is fair to a library."""

from __future__ import annotations

from dataclasses import replace

from msgspec.structs import asdict

from fsdp_conformance.harness import Capability, Conditions
from fsdp_conformance.models.trees import Node
from fsdp_conformance.suites.scenarios.course import Course
from fsdp_conformance.suites.scenarios.features_of_set_ups import SET_UPS
from fsdp_conformance.suites.scenarios.features_of_steps import STEPS, Moment
from fsdp_conformance.suites.scenarios.language import Action, Freeze, Save, Scenario


def confine(scenario: Scenario, conditions: Conditions) -> Scenario:
    """Without the steps that make no sense, and without the features that are to be avoided."""
    if Capability.PARTLY_FROZEN not in conditions.capabilities:
        scenario = replace(scenario, model=_freeze_whole_units(scenario.model, False))
    avoided, size = conditions.avoided, conditions.world_size
    for feature, remove in SET_UPS.items():
        scenario = remove(scenario, size) if feature in avoided else scenario
    checks = [check for feature, check in STEPS.items() if feature in avoided]
    course = Course()
    steps = []
    for action in scenario.steps:
        # Shrinking turns any checkpoint into a state dict, which not every library has.
        if action == Save() and Capability.STATE_DICT not in conditions.capabilities:
            continue
        fits = _names_what_exists(scenario, action) and course.allows(action)
        if fits and not any(has(Moment(scenario, course, action, size)) for has in checks):
            steps.append(action)
            course = course.after(action)
    return replace(scenario, steps=tuple(steps))


def _names_what_exists(scenario: Scenario, action: Action) -> bool:
    units = scenario.units if isinstance(action, Freeze) else ["", *scenario.units]
    given = asdict(action)
    has_unit = "unit" not in given or given["unit"] in units
    return has_unit and given.get("skip", "") in dict(scenario.model.walk())


def _freeze_whole_units(node: Node, frozen: bool) -> Node:
    frozen = node.frozen if node.unit else frozen
    children = tuple(_freeze_whole_units(child, frozen) for child in node.children)
    return replace(node, frozen=frozen, children=children)
