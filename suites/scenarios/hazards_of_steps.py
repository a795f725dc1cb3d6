"""Whether a step runs into each hazard."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from fsdp_conformance.suites._units import owner
from fsdp_conformance.suites.scenarios import language as say
from fsdp_conformance.suites.scenarios.course import Course


@dataclass(frozen=True)
class Moment:
    """A step that is about to be taken."""

    scenario: say.Scenario
    course: Course
    action: say.Action
    world_size: int

    def takes(self, *kinds: type, **values: object) -> bool:
        given = vars(self.action)
        return isinstance(self.action, kinds) and all(given[k] == v for k, v in values.items())

    @property
    def differentiates(self) -> bool:
        return self.takes(say.Accumulate, say.Backward)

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


def _skips_unit(m: Moment) -> bool:
    """Whether it skips a unit, or a part of one that has no other layer to rely on."""
    path, nodes = m.skipped, dict(m.scenario.model.walk())
    around = owner(path, m.scenario.units)
    idle = bool(around) and (nodes[around].layer == "none" or nodes[around].frozen)
    return bool(path) and (idle or nodes[path].has_unit)


def _replicated(m: Moment) -> bool:
    return (m.scenario.replicas or 1) > 1


def _has_empty_shard(m: Moment) -> bool:
    """Whether some parameter's rows, dealt out in equal runs, end before the last rank."""
    ranks = m.world_size // (m.scenario.replicas or 1)
    rows = 1 if m.model_has(layer="scalar") else m.scenario.width
    return math.ceil(rows / ranks) * (ranks - 1) >= rows


def _freezes(m: Moment) -> bool:
    return m.model_has(frozen=True) or m.course.has(say.Freeze)


def _has_run(m: Moment) -> bool:
    return m.course.has(say.Accumulate, say.Forward, say.Evaluate)


def _stepped_before_saving(m: Moment) -> bool:
    kinds = [type(each) for each in m.course.past]
    return say.Step in kinds and say.Save in kinds[kinds.index(say.Step) :]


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
    "state.resume_unused": lambda m: (
        m.takes(say.Load)
        and m.course.saved != say.Save("model")
        and m.scenario.optimizer != "sgd"
        and (m.model_has(spare=True) or m.has_idled)
    ),
    "state.load_after_evaluation": lambda m: m.takes(say.Load) and m.course.trailing,
    "state.saving_before_first_step": lambda m: m.saves_optimizer and not m.course.has(say.Step),
    "state.resume_empty_shards": lambda m: (
        m.takes(say.Save, kind="sharded") and _has_empty_shard(m)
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
    "train.reuse_options": lambda m: (
        m.scenario.casts and m.takes(say.Forward, say.Accumulate) and m.course.waiting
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
        and (
            m.scenario.optimizer == "sgd"
            or (m.scenario.units and (_freezes(m) or not _stepped_before_saving(m)))
        )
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
        and any(node.checkpoint != "no" for _, node in m.scenario.model.walk())
    ),
    "train.thaw_after_start": lambda m: m.takes(say.Freeze, thaw=True) and m.model_has(frozen=True),
    "train.freeze_later": lambda m: (
        m.takes(say.Freeze, thaw=False) and m.scenario.optimizer != "sgd"
    ),
    "state.load_shards_after_freezing": lambda m: (
        m.takes(say.Load) and m.course.saved == say.Save("sharded") and m.course.has(say.Freeze)
    ),
}
