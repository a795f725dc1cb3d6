"""More hazards, in the form of those in `hazards`.

Where libraries fail one clause for different reasons, a hazard names one of its cases instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fsdp_conformance.harness import Conditions
from fsdp_conformance.models.trees import Node
from fsdp_conformance.suites._units import owner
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


def _busy(node: Node, idle: bool = False) -> Node:
    """Without spare parameters in the units that may have no others to train."""
    if node.unit:
        idle = all(each.layer == "none" or each.frozen for each in _owned(node))
    children = tuple(_busy(child, idle) for child in node.children)
    return replace(node, spare=node.spare and not idle, children=children)


def _casts(scenario: say.Scenario) -> bool:
    """Whether the whole parameters differ from their shards in dtype or device."""
    return scenario.offload or scenario.precision != "fp32"


def _skips_unit(m: Moment) -> bool:
    """Whether it skips a unit, or a part of one that has no other layer to rely on."""
    path, nodes = vars(m.action).get("skip", ""), dict(m.scenario.model.walk())
    around = owner(path, m.scenario.units)
    idle = bool(around) and (nodes[around].layer == "none" or nodes[around].frozen)
    return bool(path) and (idle or _has_unit(nodes[path]))


def _replicated(m: Moment) -> bool:
    return (m.scenario.replicas or 1) > 1


def _reenters(node: Node) -> bool:
    return any(each.checkpoint == "reentrant" for each in _below(node))


def _freezes(m: Moment) -> bool:
    return m.model_has(frozen=True) or m.course.has(say.Freeze)


def _has_run(m: Moment) -> bool:
    return m.course.has(say.Accumulate, say.Forward, say.Evaluate)


def _stepped_before_saving(m: Moment) -> bool:
    kinds = [type(each) for each in m.course.past]
    return say.Step in kinds and say.Save in kinds[kinds.index(say.Step) :]


SET_UPS: dict[str, Callable[[say.Scenario, int], say.Scenario]] = {
    "train.steps[nested-adam-w2]": lambda s, _: (
        replace(s, optimizer="momentum") if s.optimizer in ("adam", "adamw") else s
    ),
    "train.outside_modules": lambda s, _: replace(s, model=_thawed(s.model)),
    "train.unused_units[used-at-first-w2]": lambda s, _: replace(s, model=_busy(s.model)),
    "rewrap.same_output": lambda s, _: _where(
        s, lambda n: s.offload and n.unit and not any(_owned(n)), unit=False
    ),
    "train.reuse_options": lambda s, _: _where(
        s, lambda n: _casts(s) and s.strategy != "full" and _has_unit(n), twice=False
    ),
    "train.checkpointing_options": lambda s, _: _where(
        s, lambda n: n.checkpoint == "plain" and _has_unit(n), checkpoint="no"
    ),
    "precision.frozen_weights": lambda s, _: _where(
        s, lambda _: s.precision != "fp32", frozen=False
    ),
    "train.reentrant_twice": lambda s, _: _where(s, _reenters, twice=False),
    "precision.single_rank": lambda s, size: (
        replace(s, precision="bf16+fp32")
        if s.precision == "bf16" and size == (s.replicas or 1)
        else s
    ),
    "precision.master_weights[bf16-resident-w2]": lambda s, _: replace(s, precision="fp32"),
}

STEPS: dict[str, Callable[[Moment], object]] = {
    "train.reuse_options": lambda m: (
        _casts(m.scenario) and m.takes(say.Forward, say.Accumulate) and m.course.waiting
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
        _replicated(m) and m.differentiates and m.course.summed and not m.course.unsynced
    ),
    "train.outside_modules": lambda m: m.takes(say.Accumulate, sync=False) and _freezes(m),
    "state.resume_stateless": lambda m: (
        m.takes(say.Load)
        and m.course.saved == say.Save("whole")
        and m.scenario.units
        and (_freezes(m) or not _stepped_before_saving(m))
    ),
    "hybrid.changing_parameters[other-w2]": lambda m: (
        _replicated(m) and m.takes(say.Accumulate, sync=False)
    ),
    "state.load_shards_after_evaluation": lambda m: (
        m.takes(say.Load, fresh=False)
        and m.course.saved == say.Save("sharded")
        and m.course.trailing
    ),
    "summon.inner_first_frees": lambda m: (
        m.takes(say.Summon) and not m.takes(say.Summon, unit="") and not _has_run(m)
    ),
    "summon.writeback[outer-offload-fresh-w2]": lambda m: (
        m.scenario.offload and m.takes(say.Summon, edit=True)
    ),
    "train.evaluation_before_recompute": lambda m: (
        m.takes(say.Evaluate)
        and m.course.waiting
        and any(node.checkpoint != "no" for node in _below(m.scenario.model))
    ),
    "train.thaw_after_start": lambda m: m.takes(say.Freeze, thaw=True) and m.model_has(frozen=True),
    "train.freeze_later": lambda m: (
        m.takes(say.Freeze, thaw=False) and m.scenario.optimizer != "sgd"
    ),
    "state.load_shards_after_freezing": lambda m: (
        m.takes(say.Load) and m.course.saved == say.Save("sharded") and m.course.has(say.Freeze)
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
