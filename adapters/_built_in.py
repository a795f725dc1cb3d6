"""What a subclass of a built-in adapter inherits."""

from __future__ import annotations

from fsdp_conformance.harness import Adapter, Capability

_LATER = {
    *(Capability.TENSOR_PARALLEL, Capability.SEQUENCE_PARALLEL, Capability.EXPERT_PARALLEL),
    *(Capability.PIPELINE_PARALLEL, Capability.INTERLEAVED_STAGES, Capability.CONTEXT_PARALLEL),
    *(Capability.SHARD_DIMENSIONS, Capability.PARTIAL_RESHARD, Capability.ASYNC_SAVE),
    *(Capability.COMPILED_UNITS, Capability.COMPILED_MODEL),
    *(Capability.TENSOR_SUBCLASSES, Capability.PACKED_WEIGHTS, Capability.INTEGER_WEIGHTS),
    Capability.OWN_POLICIES,
}


class BuiltInAdapter(Adapter):
    """A subclass with a `shard` of its own may be older than some capabilities, and would then be
    blamed for ignoring what they ask. So it has those only if it says so."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        nearest = next(each for each in map(vars, cls.mro()) if {"shard", "capabilities"} & {*each})
        if "capabilities" not in nearest:
            cls.capabilities = frozenset(cls.capabilities) - _LATER
