"""Read DTensors without their own redistribution, which is among what the suite judges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_conformance.adapters.torch_parallel import from_each_rank
from fsdp_conformance.harness import OptimizerFactory

KEPT_APART = "ignored parameters have optimizer groups of their own, since they are no DTensors"


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _cut_dimensions(tensor: DTensor) -> dict[int, int]:
    """By the mesh's dimensions. A strided shard is no `Shard` in every release."""
    placements: Sequence[Any] = tensor.placements
    return {axis: each.dim for axis, each in enumerate(placements) if hasattr(each, "dim")}


def whole(named: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Collective: CPU copies with their shards joined, in one exchange for each group.

    The shards are cut last, and come first in the mesh. So the outer dimensions are joined first.
    """
    joined: dict[str, Tensor] = {}
    cuts: dict[tuple[int, dist.ProcessGroup], dict[str, int]] = defaultdict(dict)
    for name, value in named.items():
        if isinstance(value, DTensor) and (dimensions := _cut_dimensions(value)):
            joined[name] = local(value.detach()).cpu()  # Joining makes the copy.
            for axis, dimension in dimensions.items():
                cuts[axis, value.device_mesh.get_group(axis)][name] = dimension
        elif value is not None:
            joined[name] = local(value.detach()).to("cpu", copy=True)
    for (_, group), along in sorted(cuts.items(), key=lambda cut: cut[0][0]):
        ranks = from_each_rank({name: joined[name] for name in along}, group)
        for name, dimension in along.items():
            parts = [each[name] for each in ranks]  # An empty one may have any shape.
            joined[name] = torch.cat([each for each in parts if each.numel()] or parts, dimension)
    return joined


def kept_apart(factory: OptimizerFactory, is_plain: Callable[[Tensor], bool]) -> OptimizerFactory:
    """An optimizer steps a group with one operator, which takes DTensors or plain tensors."""

    def build(given: Iterable[Any]) -> torch.optim.Optimizer:
        listed = list(given)
        groups = listed if isinstance(listed[0], dict) else [{"params": listed}]
        return factory(
            {**group, "params": weights}
            for group in groups
            for plain in (False, True)
            if (weights := [p for p in group["params"] if is_plain(p) == plain])
        )

    return build
