"""What each profile covers, and so which one a case counts against.

A case counts only against a profile that requires every capability that it needs. Otherwise a
library could mend a profile by no longer declaring the capability under which it fails.
"""

from __future__ import annotations

from collections.abc import Set as AbstractSet
from dataclasses import dataclass

from fsdp_conformance.harness.adapter.capabilities import Capability as C
from fsdp_conformance.harness.spec.profiles import Profile


@dataclass(frozen=True)
class Scope:
    tier: int
    """A finding that has cases in a lower tier counts against that, and only blocks this one."""
    use: str
    own: AbstractSet[C] = frozenset()
    """The capabilities that it is about. They draw a case from any area into it."""
    beside: AbstractSet[C] = frozenset()
    """Those that such a use goes with."""
    akin: AbstractSet[C] = frozenset()
    """Other ways to the same use. It does not require them, but names their silent findings."""

    @property
    def required(self) -> frozenset[C]:
        return frozenset(self.own).union(self.beside)


_CASTING = {C.MIXED_PRECISION, C.REDUCE_DTYPE}
_SAVING = {C.STATE_DICT, C.LOAD_STATE_DICT, C.OPTIMIZER_STATE, C.SHARDED_CHECKPOINT}
_PARALLEL = {
    *(C.TENSOR_PARALLEL, C.SEQUENCE_PARALLEL, C.EXPERT_PARALLEL, C.CONTEXT_PARALLEL),
    *(C.PIPELINE_PARALLEL, C.INTERLEAVED_STAGES),
    *(C.SHARD_DIMENSIONS, C.PARTIAL_RESHARD, C.ASYNC_SAVE),
}
_COMPILED = {C.COMPILED_UNITS, C.COMPILED_MODEL}
_QUANTISED = {C.TENSOR_SUBCLASSES, C.PACKED_WEIGHTS, C.INTEGER_WEIGHTS}
_NOT_IN_THE_WRAPPER = {
    *(C.FLAT_LAYOUT, C.FREES_ROOT, C.GRADIENT_BUFFER, C.MESH, C.PARAMETER_GROUPS, C.PARTLY_FROZEN),
    *(C.NO_REPLICA_SYNC, C.BROADCAST_LOAD, C.LIVE_SHARDS, C.SUMMON_COMPUTE_COPY, C.SUMMON_IN_PASS),
    # A profile's required capabilities are fixed, so later ones are here whoever has them.
    *(C.UNIT_OPTIONS, C.JOINED_UNITS, C.ROOT_MODULE, C.FORWARD_METHODS, C.TUNINGS, C.UNSHARD),
    *(C.KEEP_GATHERED, C.RECOVERY, C.PLAIN_CLIP, C.GRADIENT_DIVISOR, C.STEP_IN_BACKWARD),
    *(C.PARTIAL_STATE, C.SUMMON_GRADS, C.OUTPUT_DTYPE, C.UNCAST_INPUTS),
    *(C.INITIAL_STATE, C.CPU_TRAINING, C.ONLY_COMPILED, *_PARALLEL, *_COMPILED, *_QUANTISED),
    *(C.OWN_POLICIES, C.ACTIVATION_CHECKPOINTING, C.WHOLE_CHECKPOINT, C.RANK0_LOADING),
    *(C.TRUE_PRECISION, C.FIT, C.CLIP_VALUE),
}

SCOPES = {
    Profile.TRAINING: Scope(
        0,
        "The ordinary loop, with accumulation and activation checkpointing.",
        akin={C.FIT, C.ACTIVATION_CHECKPOINTING},
    ),
    Profile.MEMORY: Scope(1, "Holding and sending no more than sharding promises."),
    Profile.MIXED_PRECISION: Scope(
        2, "Computing in 16 bits.", _CASTING | {C.LOW_PRECISION_MASTERS}, akin={C.TRUE_PRECISION}
    ),
    Profile.IRREGULAR: Scope(
        3,
        "Rare orders of calls, and unusual models.",
        {C.LATE_OPTIMIZER},
        _CASTING
        | {C.CLIP, C.FREEZE_LATER, C.STATE_DICT, C.LOAD_STATE_DICT, C.LOW_PRECISION_MASTERS},
    ),
    Profile.CHECKPOINTING: Scope(
        3,
        "Saving, loading and resuming, whole and sharded.",
        _SAVING | {C.RANK0_STATE_DICT},
        {C.MIXED_PRECISION, C.UNIT_PARAMETER_GROUPS},
        {C.WHOLE_CHECKPOINT},
    ),
    Profile.FINE_TUNING: Scope(
        3,
        "Frozen parameters, and optimizer settings by parameter.",
        {C.PARTLY_FROZEN, C.FREEZE_LATER, C.PARAMETER_GROUPS, C.UNIT_PARAMETER_GROUPS},
        _CASTING,
    ),
    Profile.META_INIT: Scope(
        3, "Starting from the meta device.", {C.META_INIT}, {C.MIXED_PRECISION, C.CLASS_POLICY}
    ),
    Profile.HYBRID: Scope(
        4,
        "Sharding within replicas (HSDP).",
        {C.HYBRID, C.NO_REPLICA_SYNC},
        _CASTING | {C.LOW_PRECISION_MASTERS, C.NO_SYNC, C.SHARDED_CHECKPOINT, C.LOCAL_PARAMETERS},
    ),
    Profile.OFFLOAD: Scope(
        4,
        "Keeping shards on the CPU.",
        {C.CPU_OFFLOAD},
        _CASTING | {C.LOAD_STATE_DICT, C.SHARDED_CHECKPOINT},
    ),
    Profile.WRAPPER_API: Scope(
        5,
        "All other calls and options of torch's `FullyShardedDataParallel`, such as clipping, "
        "`no_sync`, summons and the other strategies, and their combinations with the above.",
        set(C) - _NOT_IN_THE_WRAPPER,
    ),
    Profile.PARALLEL: Scope(
        6,
        "With tensor, expert, pipeline and context parallelism, and other layouts of shards.",
        _PARALLEL,
        _CASTING
        | _SAVING
        | {C.MESH, C.SUBGROUP, C.HYBRID, C.SHARD_GRAD_OP, C.CPU_OFFLOAD, C.NO_SYNC, C.CLIP}
        | {C.RESHARD_WORLD, C.LOCAL_PARAMETERS, C.JOINED_UNITS},
    ),
    Profile.COMPILE: Scope(6, "With `torch.compile`.", _COMPILED, _CASTING | _SAVING | {C.NO_SYNC}),
    Profile.SUBCLASS: Scope(
        6,
        "Tensor subclasses and quantised weights, as in float8 training and QLoRA.",
        _QUANTISED,
        _CASTING | _SAVING | {C.PARTLY_FROZEN, C.SHARD_GRAD_OP, C.CPU_OFFLOAD, C.NO_SYNC},
    ),
}
"""The most basic comes first."""


def profile_of(topic: Profile | None, needs: AbstractSet[C]) -> Profile | None:
    """For a case of a clause that is about `topic`. None if no profile requires all it needs."""
    if topic is None:
        return None
    drawn = [name for name, scope in SCOPES.items() if scope.own & needs]
    return next((name for name in (topic, *drawn) if needs <= SCOPES[name].required), None)


def most_basic(profiles: AbstractSet[Profile | None]) -> Profile | None:
    return next((name for name in SCOPES if name in profiles), None)
