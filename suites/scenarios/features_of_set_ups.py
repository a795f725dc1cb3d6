"""How to take each feature out of a model and its options, at a world size."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from fsdp_conformance.harness import ScenarioFeature as F
from fsdp_conformance.models.trees import Node
from fsdp_conformance.suites.scenarios import language as say


def _visit(node: Node, change: Callable[[Node], Node]) -> Node:
    return change(replace(node, children=tuple(_visit(each, change) for each in node.children)))


def _changed(scenario: say.Scenario, change: Callable[[Node], Node]) -> say.Scenario:
    return replace(scenario, model=_visit(scenario.model, change))


def _not_reentrant(node: Node) -> Node:
    return replace(node, checkpoint="plain") if node.checkpoint == "reentrant" else node


def _where(scenario: say.Scenario, found: Callable[[Node], object], **plain: Any) -> say.Scenario:
    """With `plain` values in each node that is `found`, from the leaves up."""
    return _changed(scenario, lambda node: replace(node, **plain) if found(node) else node)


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


SET_UPS: dict[F, Callable[[say.Scenario, int], say.Scenario]] = {
    F.UNUSED_WITH_OPTIMIZER_STATE: lambda s, _: (
        s if s.optimizer == "sgd" else _where(s, lambda n: n.spare, spare=False)
    ),
    F.REENTRANT_PART_OF_UNIT: lambda s, _: _changed(
        s, lambda n: n if n.unit else _not_reentrant(n)
    ),
    F.REENTRANT_TWICE: lambda s, _: _changed(
        s, lambda n: _visit(n, _not_reentrant) if n.twice else n
    ),
    F.ONE_RANK_PER_REPLICA: lambda s, size: replace(s, replicas=None) if s.replicas == size else s,
    F.ADAM: lambda s, _: (
        replace(s, optimizer="momentum") if s.optimizer in ("adam", "adamw", "fused") else s
    ),
    F.FUSED_OPTIMIZER: lambda s, _: replace(s, optimizer="adamw") if s.optimizer == "fused" else s,
    F.RMSPROP: lambda s, _: replace(s, optimizer="momentum") if s.optimizer == "rmsprop" else s,
    F.TUNING: lambda s, _: replace(s, tuning=None),
    F.CONTAINERS: lambda s, _: _where(s, lambda n: n.call in ("tuple", "dict"), call="position"),
    F.KEYWORD_CALL: lambda s, _: _where(s, lambda n: n.call == "keyword", call="position"),
    F.FORWARD_HOOK: lambda s, _: _where(s, lambda n: n.hooked, hooked=False),
    F.FROZEN_ROOT: lambda s, _: replace(s, model=_thawed(s.model)),
    F.UNUSED_UNIT: lambda s, _: replace(s, model=_busy(s.model)),
    F.EMPTY_UNIT_OFFLOADED: lambda s, _: _where(
        s, lambda n: s.offload and n.unit and not any(_owned(n)), unit=False
    ),
    F.REUSE_OF_CAST_UNIT: lambda s, _: _where(
        s, lambda n: s.casts and s.strategy != "full" and n.has_unit, twice=False
    ),
    F.CHECKPOINT_AROUND_UNIT: lambda s, _: _where(
        s, lambda n: n.checkpoint == "plain" and n.has_unit, checkpoint="no"
    ),
    F.FROZEN_IN_LOW_PRECISION: lambda s, _: _where(
        s, lambda _: s.precision != "fp32", frozen=False
    ),
    F.LOW_PRECISION_REDUCTION_ON_ONE_RANK: lambda s, size: (
        replace(s, precision="bf16+fp32")
        if s.precision == "bf16" and size == (s.replicas or 1)
        else s
    ),
    F.MIXED_PRECISION: lambda s, _: replace(s, precision="fp32"),
}
