"""What each hard clause looks like in a scenario, so that a search can steer around it.

A hazard is avoided only for a library with a known deviation from its clause.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fsdp_conformance.harness import Conditions
from fsdp_conformance.models.trees import Node
from fsdp_conformance.suites.scenarios import hazards_more
from fsdp_conformance.suites.scenarios import language as say
from fsdp_conformance.suites.scenarios.course import Course


@dataclass(frozen=True)
class Moment:
    """A step that is about to be taken."""

    scenario: say.Scenario
    course: Course
    action: say.Action

    def takes(self, *kinds: type, **values: object) -> bool:
        given = vars(self.action)
        return isinstance(self.action, kinds) and all(given[k] == v for k, v in values.items())

    @property
    def differentiates(self) -> bool:
        return self.takes(say.Accumulate, say.Backward)

    @property
    def changes_weights(self) -> bool:
        return self.takes(say.Step, say.Load) or self.takes(say.Summon, edit=True)

    @property
    def skipped(self) -> str:
        """What this step's forward leaves out."""
        return str(vars(self.action).get("skip", ""))

    @property
    def skips(self) -> set[str]:
        """What the forwards that would then be summed have skipped."""
        return set(self.course.after(self.action).summed)

    @property
    def follows_forward(self) -> bool:
        """A forward with gradients has run since the last backward."""
        kinds = (say.Forward, say.Accumulate, say.Backward)
        passes = [each for each in self.course.past if isinstance(each, kinds)]
        return bool(passes) and isinstance(passes[-1], say.Forward)

    @property
    def has_idled(self) -> bool:
        """A module has been skipped, frozen or thawed."""
        return self.course.has(say.Freeze) or any(vars(e).get("skip") for e in self.course.past)

    @property
    def low(self) -> bool:
        return self.scenario.precision != "fp32"

    def model_has(self, **values: object) -> bool:
        """Whether some node has all these values."""
        return any(values.items() <= vars(node).items() for _, node in self.scenario.model.walk())

    @property
    def reads_state(self) -> bool:
        return self.takes(say.Save, say.Summon)

    @property
    def saves_optimizer(self) -> bool:
        return self.takes(say.Save) and not self.takes(say.Save, kind="model")


def _visit(node: Node, change: Callable[[Node], Node]) -> Node:
    return change(replace(node, children=tuple(_visit(each, change) for each in node.children)))


def _changed(scenario: say.Scenario, change: Callable[[Node], Node]) -> say.Scenario:
    return replace(scenario, model=_visit(scenario.model, change))


def _not_reentrant(node: Node) -> Node:
    return replace(node, checkpoint="plain") if node.checkpoint == "reentrant" else node


def _without(scenario: say.Scenario, **plain: Any) -> say.Scenario:
    return _changed(scenario, lambda node: replace(node, **plain))


SET_UPS: dict[str, Callable[[say.Scenario, int], say.Scenario]] = {
    "train.unused_parameters_rest": lambda s, _: (
        s if s.optimizer == "sgd" else _without(s, spare=False)
    ),
    "train.reentrant_part": lambda s, _: _changed(s, lambda n: n if n.unit else _not_reentrant(n)),
    "train.reentrant_twice": lambda s, _: _changed(
        s, lambda n: _visit(n, _not_reentrant) if n.twice else n
    ),
    "hybrid.one_shard": lambda s, size: replace(s, replicas=None) if s.replicas == size else s,
}
"""How to take each hazard out of a model and its options, at a world size."""

STEPS: dict[str, Callable[[Moment], object]] = {
    "train.forward_before_step": lambda m: m.takes(say.Step) and m.course.trailing,
    "train.abandoned_forward_options": lambda m: (
        (m.takes(say.Freeze) and m.follows_forward)
        or (
            (m.low or m.scenario.offload)
            and (m.course.abandons(m.action) or (m.course.waiting and m.takes(say.Accumulate)))
        )
    ),
    "train.separate_backwards": lambda m: m.differentiates and m.course.after(m.action).waiting,
    "train.unused_parameters_rest": lambda m: m.scenario.optimizer != "sgd" and m.skipped,
    "train.unused_units_offload": lambda m: m.scenario.offload and m.skipped,
    "train.reentrant_twice": lambda m: (
        m.takes(say.Forward) and m.course.waiting and m.model_has(checkpoint="reentrant")
    ),
    "train.freeze_after_evaluation": lambda m: (
        m.takes(say.Freeze) and m.course.trailing and m.scenario.strategy != "full"
    ),
    "train.idle_without_sharding": lambda m: m.scenario.strategy == "none" and m.skipped,
    "state.after_idle_prefetch": lambda m: (
        m.low and m.scenario.prefetch == "forward" and m.takes(say.Forward) and m.skipped
    ),
    "train.thaw_in_low_precision": lambda m: m.low and m.takes(say.Freeze, thaw=True),
    "accumulate.offload": lambda m: m.scenario.offload and m.differentiates and m.course.summed,
    "accumulate.changing_parameters": lambda m: m.course.unsynced and len(m.skips) > 1,
    "accumulate.unit_left_out": lambda m: m.course.unsynced and m.skipped,
    "hybrid.changing_parameters": lambda m: m.scenario.replicas and len(m.skips) > 1,
    "clip.missing_gradients": lambda m: m.takes(say.Clip, norm="inf"),
    "clip.after_evaluation": lambda m: m.takes(say.Clip) and m.course.trailing,
    "summon.inner_first": lambda m: (
        m.takes(say.Summon)
        and not m.takes(say.Summon, unit="")
        and not m.course.has(say.Accumulate, say.Forward, say.Evaluate)
    ),
    "state.load": lambda m: m.scenario.offload and m.takes(say.Load),
    "state.resume_stateless": lambda m: (
        m.scenario.optimizer == "sgd" and m.takes(say.Load) and m.course.saved == say.Save("whole")
    ),
    "state.resume_unused": lambda m: (
        m.takes(say.Load)
        and m.course.saved != say.Save("model")
        and m.scenario.optimizer != "sgd"
        and (m.model_has(spare=True) or m.has_idled)
    ),
    "state.load_after_evaluation": lambda m: m.takes(say.Load) and m.course.trailing,
    "state.saving_before_first_step": lambda m: m.saves_optimizer and not m.course.has(say.Step),
    "state.resume_empty_shards": lambda m: (
        m.takes(say.Save, kind="sharded") and (m.scenario.width < 3 or m.model_has(layer="scalar"))
    ),
    "state.saving_before_backward": lambda m: (
        m.takes(say.Save, kind="sharded") and m.course.waiting and not m.course.summed
    ),
    "accumulate.one_element": lambda m: (
        m.differentiates
        and (m.course.summed or m.course.zeros)
        and (m.scenario.width == 1 or m.model_has(layer="scalar"))
    ),
    "state.reading_before_recompute": lambda m: (
        m.reads_state
        and m.course.waiting
        and m.low
        and any(node.checkpoint != "no" for _, node in m.scenario.model.walk())
    ),
}
"""Whether a step runs into each hazard."""


def avoided(conditions: Conditions) -> list[str]:
    return sorted(conditions.deviating & {*SET_UPS, *STEPS} | hazards_more.avoided(conditions))


def clear_set_up(scenario: say.Scenario, conditions: Conditions) -> say.Scenario:
    for clause, clear in SET_UPS.items():
        if clause in conditions.deviating:
            scenario = clear(scenario, conditions.world_size)
    return hazards_more.clear_set_up(scenario, conditions)


def meets(
    scenario: say.Scenario, course: Course, action: say.Action, conditions: Conditions
) -> bool:
    moment = Moment(scenario, course, action)
    if hazards_more.meets(moment, conditions):
        return True
    return any(met(moment) for clause, met in STEPS.items() if clause in conditions.deviating)
