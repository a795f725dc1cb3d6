"""One rank's place in the run, its device, and its talk with the other ranks."""

from __future__ import annotations

import math
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdp_conformance.harness.adapter.base import Adapter
from fsdp_conformance.harness.devices.base import CUDA_GRANULARITY, Device, Granularity
from fsdp_conformance.harness.devices.registry import device_for
from fsdp_conformance.harness.signals import HarnessError, NotRun
from fsdp_conformance.harness.testing.observations import Observations

T = TypeVar("T")

_BUSY_CYCLES = 50_000_000


@dataclass
class RankContext:
    rank: int
    size: int
    device: torch.device
    group: dist.ProcessGroup
    """All ranks, on the backend under test."""
    adapter: Adapter
    seed: int
    side_group: dist.ProcessGroup
    """All ranks, over gloo: the harness's own talk stays off the library's wire."""
    measurements: list[tuple[str, str, int]] = field(default_factory=list, repr=False)
    """Series, label and bytes of each figure that this rank wants in the report."""
    observations: Observations = field(default_factory=Observations, repr=False)

    @property
    def hardware(self) -> Device:
        """What differs by device. Ask this, and never the device's name."""
        return device_for(self.device)

    def gather(self, value: T) -> list[T]:
        """Collective: every rank's `value`, which must pickle. Move tensors to the CPU first."""
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.side_group)
        return values

    def stack(self, tensor: Tensor) -> Tensor:
        """Collective: every rank's `tensor`, all of one shape, stacked on the CPU."""
        mine = tensor.detach().cpu().contiguous()
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(parts, mine, group=self.side_group)
        return torch.stack(parts)

    def subgroup(self, partition: Sequence[Sequence[int]]) -> dist.ProcessGroup:
        """Collective: create a group for each list of ranks, and return this rank's."""
        groups = [dist.new_group(list(ranks)) for ranks in partition]
        mine: dist.ProcessGroup = next(
            group for group, ranks in zip(groups, partition, strict=True) if self.rank in ranks
        )
        return mine

    def mesh(self, **sizes: int) -> DeviceMesh:
        """Collective: all ranks as a mesh with these named dimensions, the last one innermost."""
        if math.prod(sizes.values()) != self.size:
            raise HarnessError(f"a mesh of {sizes} does not fit {self.size} ranks")
        return init_device_mesh(
            self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)
        )

    def generator(self, index: int = 0, coordinate: int | None = None) -> torch.Generator:
        """A CPU generator that differs by `index`, and by rank or data-parallel `coordinate`."""
        place = self.rank if coordinate is None else coordinate
        return torch.Generator().manual_seed(hash((self.seed, place, index)) % 2**63)

    def other_device(self) -> torch.device:
        """Collective: another rank's device. Any other may be leased to another pool."""
        here = socket.gethostname()
        places = self.gather((here, self.device))
        others = [device for host, device in places if host == here and device != self.device]
        if not all(self.gather(bool(others))):
            raise NotRun("the case needs ranks on two devices of each machine")
        for problem in filter(None, self.gather(_why_unusable(others[0]))):
            raise NotRun(
                "the case needs a rank to use another's device, which exclusive-process mode "
                f"forbids: {problem}"
            )
        return others[0]

    def keep_busy(self) -> None:
        """Queue some tens of milliseconds of work on the device's current stream."""
        self.hardware.delay(_BUSY_CYCLES)

    def allocated_bytes(self) -> int | None:
        """The bytes in live tensors on the device; None on the CPU, which keeps no count."""
        if not self.hardware.is_accelerator:
            return None
        self.hardware.synchronize()
        return self.hardware.allocated()[0]

    def granularity(self) -> Granularity:
        """How the device's allocator rounds. Bounds allow for no more than CUDA's does."""
        mine = self.hardware.granularity()
        if mine.block > CUDA_GRANULARITY.block or mine.unsplit > CUDA_GRANULARITY.unsplit:
            raise NotRun(f"the allocator rounds by {mine}, which could hide a copy of the shards")
        return mine

    def record(self, series: str, figures: Iterable[tuple[str, int]]) -> None:
        """Put labelled counts of bytes into the report."""
        self.measurements += [(str(series), str(label), int(count)) for label, count in figures]


def _why_unusable(device: torch.device) -> str:
    """Why this process cannot allocate there: in exclusive-process mode a GPU serves only one."""
    try:
        torch.empty(1, device=device)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return ""
