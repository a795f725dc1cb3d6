"""What the user asks for, and what the ranks find. Both cross processes as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from fsdp_conformance.harness.protocol.codec import decode, encode

FOLDER = "FSDP_CONFORMANCE_EXPLAIN"
"""The environment variable that names the folder in which these files lie."""


@dataclass
class _Stored:
    def save(self, path: Path) -> None:
        path.write_text(encode(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        return decode(path.read_text(), cls)


@dataclass
class Request(_Stored):
    factory: str
    world_size: int = 2
    wrap_classes: list[str] = field(default_factory=list)
    wrap_size: int | None = None
    strategy: str = "full"
    precision: str = "fp32"
    optimizer: str = "adam"
    accumulate: int = 1
    no_sync: bool = False


@dataclass
class Survey(_Stored):
    """The plain model."""

    elements: int
    nbytes: int
    dtype: str
    """That of most of its bytes."""
    on_device: bool
    classes: list[str]
    """Those of all its modules but the root."""
    blocks: list[tuple[str, int, int]]
    """The classes that would make good units, best first, with their count and mean bytes."""
    units: int
    """How many inner units with parameters the request makes."""


@dataclass
class Usage(_Stored):
    """One rank's bytes on the device. Each part is at its own largest, so they need not add up."""

    start_up: int
    parameters: int
    gradients: int
    optimizer: int
    gathered: int
    activations: int
    peak: int
    reserved: int
    accumulated: int
    """The gradients held between the backward passes of one step."""
    timeline: list[tuple[str, int, int]]
    """For each stretch of a step: its phase, its peak, and the part of that which is sharded."""

    def projected_peak(self, measured_ranks: int, ranks: int) -> int:
        """Shards shrink with the world. Gathered units, buffers and activations do not."""
        saved = 1 - measured_ranks / ranks
        return round(max(peak - saved * sharded for _, peak, sharded in self.timeline))


def in_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
