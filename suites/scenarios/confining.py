"""Make any scenario one that is fair to a library."""

from __future__ import annotations

from dataclasses import replace

from fsdp_conformance.harness import Capability, Conditions
from fsdp_conformance.models.trees import Node
from fsdp_conformance.suites.scenarios import hazards
from fsdp_conformance.suites.scenarios.course import Course
from fsdp_conformance.suites.scenarios.language import Action, Freeze, Save, Scenario


def confine(scenario: Scenario, conditions: Conditions) -> Scenario:
    """Without the steps that make no sense, and without the library's known hazards."""
    if Capability.PARTLY_FROZEN not in conditions.capabilities:
        scenario = replace(scenario, model=_freeze_whole_units(scenario.model, False))
    scenario = hazards.clear_set_up(scenario, conditions)
    course = Course()
    steps = []
    for action in scenario.steps:
        # Shrinking turns any checkpoint into a state dict, which not every library has.
        if action == Save() and Capability.STATE_DICT not in conditions.capabilities:
            continue
        fits = _names_what_exists(scenario, action) and course.allows(action)
        if fits and not hazards.meets(scenario, course, action, conditions):
            steps.append(action)
            course = course.after(action)
    return replace(scenario, steps=tuple(steps))


def _names_what_exists(scenario: Scenario, action: Action) -> bool:
    units = scenario.units if isinstance(action, Freeze) else ["", *scenario.units]
    given = vars(action)
    has_unit = "unit" not in given or given["unit"] in units
    return has_unit and given.get("skip", "") in dict(scenario.model.walk())


def _freeze_whole_units(node: Node, frozen: bool) -> Node:
    frozen = node.frozen if node.unit else frozen
    children = tuple(_freeze_whole_units(child, frozen) for child in node.children)
    return replace(node, frozen=frozen, children=children)
