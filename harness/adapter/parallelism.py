"""How a model is divided among ranks before its parts are sharded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from fsdp_conformance.harness.adapter.capabilities import Capability


class Axis(StrEnum):
    """The dimensions that the mesh of a divided model may have, the outermost first."""

    PIPELINE = "pipeline"
    """Its ranks have different stages."""
    REPLICATE = "replicate"
    """It has `Options.replicas` ranks, if those are asked for."""
    SHARD = "shard"
    """Its ranks have different shards."""
    EXPERT = "expert"
    """Its ranks have different experts."""
    CONTEXT = "context"
    """Its ranks have different positions of a sequence."""
    TENSOR = "tensor"
    """Its ranks have different parts of the split layers."""


class Split(StrEnum):
    """What tensor parallelism does to one module. Parts may be uneven, or empty."""

    COLUMNS = "columns"
    """A linear layer: each rank computes some of the output features, and keeps just those."""
    ROWS = "rows"
    """The linear layer that takes such features. The ranks' results are summed."""
    VOCABULARY = "vocabulary"
    """An embedding: each rank has some of the words. The ranks' results are summed."""
    HEAD = "head"
    """Like `COLUMNS`, but every rank gets the whole result."""
    NORM = "norm"
    """A module that works on each position by itself. Every rank has all of its parameters."""


@dataclass(frozen=True)
class TensorParallel:
    """The layers to split along `Axis.TENSOR`."""

    splits: Mapping[str, Split]
    """By the modules' paths."""
    sequence: bool = False
    """Sequence parallelism: from each sum to the next `COLUMNS` or `HEAD`, a rank has only its
    part of the activations' second dimension."""

    def needs(self) -> set[Capability]:
        return {Capability.TENSOR_PARALLEL, *[Capability.SEQUENCE_PARALLEL] * self.sequence}


class Schedule(StrEnum):
    """The order of a pipeline's passes."""

    GPIPE = "gpipe"
    """All forwards, and then all backwards."""
    ONE_F_ONE_B = "1f1b"
    """Once the pipeline is full, forwards and backwards by turns."""
    INTERLEAVED = "interleaved"
    """1F1B with several stages on each rank."""
    ZERO_BUBBLE = "zero-bubble"
    """Interleaved, with the gradients of inputs and of weights computed apart."""

    @property
    def interleaves(self) -> bool:
        """Whether a rank has several stages."""
        return self in (Schedule.INTERLEAVED, Schedule.ZERO_BUBBLE)


@dataclass(frozen=True)
class Pipeline:
    """Each stage is sharded as a root of its own, with the listed units that lie in it."""

    schedule: Schedule
    """The order of the passes."""
    microbatches: int
    """The equal parts into which a batch is cut."""

    def needs(self) -> set[Capability]:
        several = [Capability.INTERLEAVED_STAGES] * self.schedule.interleaves
        return {Capability.PIPELINE_PARALLEL, *several}
