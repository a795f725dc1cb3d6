"""Show that the default group computes correctly, so that a broken machine is not the library's."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_conformance.harness.signals import HarnessError
from fsdp_conformance.harness.testing.compare import difference

_ELEMENTS = (1, 1 << 17)
"""NCCL chooses its algorithm by size, and connects each one's transports on first use."""


def check_group(device: torch.device) -> None:
    """Collective: an all-reduce and an all-gather of values that differ by rank and by element."""
    rank, size = dist.get_rank(), dist.get_world_size()
    for elements in _ELEMENTS:
        ramp = torch.arange(-(-elements // size), dtype=torch.float32) % 251 + 1
        everyone = torch.stack([ramp * (other + 1) for other in range(size)])
        summed, mine = (everyone[rank].to(device, copy=True) for _ in range(2))
        gathered = torch.zeros(everyone.shape, device=device)
        dist.all_reduce(summed)
        _require(summed, everyone.sum(0), "all-reduce")
        dist.all_gather(list(gathered), mine)
        _require(gathered, everyone, "all-gather")


def _require(actual: Tensor, expected: Tensor, what: str) -> None:
    if problem := difference(actual, expected):
        raise HarnessError(f"an {what} over {dist.get_backend()} gave wrong values: {problem}")
