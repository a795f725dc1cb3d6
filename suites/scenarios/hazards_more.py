"""More hazards, in the form of those in `hazards`.

Where libraries fail one clause for different reasons, a hazard names one of its cases instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fsdp_conformance.harness import Conditions
from fsdp_conformance.models.trees import Node
from fsdp_conformance.suites.scenarios import language as say

if TYPE_CHECKING:
    from fsdp_conformance.suites.scenarios.hazards import Moment


def _where(scenario: say.Scenario, found: Callable[[Node], object], **plain: Any) -> say.Scenario:
    """With `plain` values in each node that is `found`, from the leaves up."""

    def visit(node: Node) -> Node:
        node = replace(node, children=tuple(map(visit, node.children)))
        return replace(node, **plain) if found(node) else node

    return replace(scenario, model=visit(scenario.model))


def _below(node: Node) -> list[Node]:
    return [each for _, each in node.walk()]


def _has_unit(node: Node) -> bool:
    return any(each.unit for each in _below(node))


def _owned(node: Node) -> Iterator[Node]:
    """The nodes with parameters at or below this one, outside the units below it."""
    if node.layer != "none" or node.spare:
        yield node
    for child in node.children:
        yield from () if child.unit else _owned(child)


def _thawed(node: Node) -> Node:
    children = tuple(child if child.unit else _thawed(child) for child in node.children)
    return replace(node, frozen=False, children=children)


def _skips_unit(m: Moment) -> bool:
    path = vars(m.action).get("skip")
    return bool(path) and _has_unit(dict(m.scenario.model.walk())[str(path)])


def _has_run(m: Moment) -> bool:
    return m.course.has(say.Accumulate, say.Forward, say.Evaluate)


SET_UPS: dict[str, Callable[[say.Scenario, int], say.Scenario]] = {
    "train.steps[nested-adam-w2]": lambda s, _: (
        replace(s, optimizer="momentum") if s.optimizer in ("adam", "adamw") else s
    ),
    "train.outside_modules": lambda s, _: replace(s, model=_thawed(s.model)),
    "rewrap.same_output": lambda s, _: _where(
        s, lambda n: s.offload and n.unit and not any(_owned(n)), unit=False
    ),
    "train.reuse_options": lambda s, _: _where(
        s, lambda n: s.offload and _has_unit(n), twice=False
    ),
    "train.checkpointing_options": lambda s, _: _where(
        s, lambda n: n.checkpoint == "plain" and _has_unit(n), checkpoint="no"
    ),
}

STEPS: dict[str, Callable[[Moment], object]] = {
    "train.reuse_options": lambda m: (
        m.scenario.offload and m.takes(say.Forward, say.Accumulate) and m.course.waiting
    ),
    "train.evaluation_options": lambda m: (
        m.scenario.offload and m.takes(say.Evaluate) and not _has_run(m)
    ),
    "train.unused_units[used-at-first-w2]": _skips_unit,
    "state.reading_before_backward": lambda m: m.reads_state and m.course.waiting,
    "train.unused_units[used-later-w2]": lambda m: (
        m.course.saved == say.Save("sharded")
        and m.takes(say.Load)
        and m.scenario.units
        and (m.takes(say.Load, fresh=True) or not _has_run(m))
    ),
    "state.saving_changes_nothing[whole-w2]": lambda m: (
        m.takes(say.Save, kind="whole") and m.scenario.optimizer in ("adam", "adamw")
    ),
    "hybrid.accumulation": lambda m: (
        m.scenario.replicas and m.differentiates and m.course.summed and not m.course.unsynced
    ),
}


def avoided(conditions: Conditions) -> set[str]:
    return set(filter(conditions.deviates, {*SET_UPS, *STEPS}))


def clear_set_up(scenario: say.Scenario, conditions: Conditions) -> say.Scenario:
    for name, clear in SET_UPS.items():
        if conditions.deviates(name):
            scenario = clear(scenario, conditions.world_size)
    return scenario


def meets(moment: Moment, conditions: Conditions) -> bool:
    return any(met(moment) and conditions.deviates(name) for name, met in STEPS.items())
