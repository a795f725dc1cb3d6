"""Whether a step has each feature."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import asdict

from fsdp_conformance.harness import ScenarioFeature as F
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
        given = asdict(self.action)
        return isinstance(self.action, kinds) and all(given[k] == v for k, v in values.items())

    @property
    def differentiates(self) -> bool:
        return self.takes(say.Accumulate, say.Backward)

    @property
    def skipped(self) -> str:
        """What this step's forward leaves out."""
        return str(asdict(self.action).get("skip", ""))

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
        return self.course.has(say.Freeze) or any(asdict(e).get("skip") for e in self.course.past)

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


def _edits(m: Moment) -> bool:
    return m.takes(say.Halve) and not m.takes(say.Halve, what="rate")


STEPS: dict[F, Callable[[Moment], object]] = {
    F.INFERENCE_MODE: lambda m: m.takes(say.Evaluate, inference=True),
    F.INFERENCE_MODE_FIRST: lambda m: (
        m.takes(say.Evaluate, inference=True) and say.Accumulate() not in m.course.past
    ),
    F.CHANGED_RATE: lambda m: m.takes(say.Halve, what="rate"),
    F.EDIT: _edits,
    F.EDIT_AFTER_FORWARD: lambda m: (_edits(m) or m.takes(say.Move)) and m.course.trailing,
    F.EDIT_OFFLOADED: lambda m: m.takes(say.Halve, what="weights") and m.scenario.offload,
    F.MOVE: lambda m: m.takes(say.Move),
    F.MOVE_OFFLOADED: lambda m: m.takes(say.Move) and m.scenario.offload,
    F.FORWARD_BEFORE_STEP: lambda m: m.takes(say.Step) and m.course.trailing,
    F.ABANDONED_FORWARD: lambda m: (
        (m.takes(say.Freeze) and m.follows_forward)
        or (
            (m.low or m.scenario.offload)
            and (m.course.abandons(m.action) or (m.course.waiting and m.takes(say.Accumulate)))
        )
    ),
    F.SEPARATE_BACKWARDS: lambda m: m.differentiates and m.course.after(m.action).waiting,
    F.UNUSED_WITH_OPTIMIZER_STATE: lambda m: m.scenario.optimizer != "sgd" and m.skipped,
    F.SKIP_OFFLOADED: lambda m: m.scenario.offload and m.skipped,
    F.REENTRANT_TWICE: lambda m: (
        m.takes(say.Forward) and m.course.waiting and m.model_has(checkpoint="reentrant")
    ),
    F.FREEZE_WHILE_GATHERED: lambda m: (
        m.takes(say.Freeze) and m.course.trailing and m.scenario.strategy != "full"
    ),
    F.SKIP_WITHOUT_SHARDING: lambda m: m.scenario.strategy == "none" and m.skipped,
    F.SKIP_PREFETCHED: lambda m: (
        m.low and m.scenario.prefetch == "forward" and m.takes(say.Forward) and m.skipped
    ),
    F.THAW_IN_LOW_PRECISION: lambda m: m.low and m.takes(say.Freeze, thaw=True),
    F.ACCUMULATE_OFFLOADED: lambda m: m.scenario.offload and m.differentiates and m.course.summed,
    F.NO_SYNC_CHANGING_PARAMETERS: lambda m: m.course.unsynced and len(m.skips) > 1,
    F.SKIP_AFTER_NO_SYNC: lambda m: m.course.unsynced and m.skipped,
    F.HYBRID_CHANGING_PARAMETERS: lambda m: m.scenario.replicas and len(m.skips) > 1,
    F.CLIP_BY_INFINITY_NORM: lambda m: m.takes(say.Clip, norm="inf"),
    F.CLIP_AFTER_FORWARD: lambda m: m.takes(say.Clip) and m.course.trailing,
    F.LOAD_OFFLOADED: lambda m: m.scenario.offload and m.takes(say.Load),
    F.LOAD_OPTIMIZER_OF_UNUSED: lambda m: (
        m.takes(say.Load)
        and m.course.saved != say.Save("model")
        and m.scenario.optimizer != "sgd"
        and (m.model_has(spare=True) or m.has_idled)
    ),
    F.LOAD_AFTER_FORWARD: lambda m: m.takes(say.Load) and m.course.trailing,
    F.SAVE_OPTIMIZER_BEFORE_STEP: lambda m: m.saves_optimizer and not m.course.has(say.Step),
    F.SAVE_EMPTY_SHARD: lambda m: m.takes(say.Save, kind="sharded") and _has_empty_shard(m),
    F.SAVE_SHARDS_BEFORE_BACKWARD: lambda m: (
        m.takes(say.Save, kind="sharded") and m.course.waiting and not m.course.summed
    ),
    F.ACCUMULATE_ONE_ELEMENT: lambda m: (
        m.differentiates
        and (m.course.summed or m.course.zeros)
        and (m.scenario.width == 1 or m.model_has(layer="scalar"))
    ),
    F.READ_BEFORE_RECOMPUTE: lambda m: (
        m.reads_state
        and m.course.waiting
        and m.low
        and any(node.checkpoint != "no" for _, node in m.scenario.model.walk())
    ),
    F.REUSE_OF_CAST_UNIT: lambda m: (
        m.scenario.casts and m.takes(say.Forward, say.Accumulate) and m.course.waiting
    ),
    F.EVALUATION_FIRST_OFFLOADED: lambda m: (
        m.scenario.offload and m.takes(say.Evaluate) and not _has_run(m)
    ),
    F.UNUSED_UNIT: _skips_unit,
    F.READ_BEFORE_BACKWARD: lambda m: m.reads_state and m.course.waiting,
    F.LOAD_SHARDS_BEFORE_FORWARD: lambda m: (
        m.course.saved == say.Save("sharded")
        and m.takes(say.Load)
        and m.scenario.units
        and (m.takes(say.Load, fresh=True) or not _has_run(m))
    ),
    F.SAVE_WHOLE_ADAM: lambda m: (
        m.takes(say.Save, kind="whole") and m.scenario.optimizer in ("adam", "adamw", "fused")
    ),
    F.HYBRID_ACCUMULATION: lambda m: (
        _replicated(m) and m.differentiates and m.course.summed and not m.course.unsynced
    ),
    F.NO_SYNC_WHILE_FROZEN: lambda m: m.takes(say.Accumulate, sync=False) and _freezes(m),
    F.LOAD_OPTIMIZER_WITHOUT_STATE: lambda m: (
        m.takes(say.Load)
        and m.course.saved == say.Save("whole")
        and (
            m.scenario.optimizer == "sgd"
            or (m.scenario.units and (_freezes(m) or not _stepped_before_saving(m)))
        )
    ),
    F.HYBRID_NO_SYNC: lambda m: _replicated(m) and m.takes(say.Accumulate, sync=False),
    F.LOAD_SHARDS_AFTER_FORWARD: lambda m: (
        m.takes(say.Load, fresh=False)
        and m.course.saved == say.Save("sharded")
        and m.course.trailing
    ),
    F.SUMMON_INNER_FIRST: lambda m: (
        m.takes(say.Summon) and not m.takes(say.Summon, unit="") and not _has_run(m)
    ),
    F.WRITEBACK_OFFLOADED: lambda m: m.scenario.offload and m.takes(say.Summon, edit=True),
    F.EVALUATION_BEFORE_RECOMPUTE: lambda m: (
        m.takes(say.Evaluate)
        and m.course.waiting
        and any(node.checkpoint != "no" for _, node in m.scenario.model.walk())
    ),
    F.THAW_INITIALLY_FROZEN: lambda m: m.takes(say.Freeze, thaw=True) and m.model_has(frozen=True),
    F.FREEZE_WITH_OPTIMIZER_STATE: lambda m: (
        m.takes(say.Freeze, thaw=False) and m.scenario.optimizer != "sgd"
    ),
    F.LOAD_SHARDS_AFTER_FREEZING: lambda m: (
        m.takes(say.Load) and m.course.saved == say.Save("sharded") and m.course.has(say.Freeze)
    ),
}
