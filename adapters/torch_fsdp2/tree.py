"""The sharded model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fsdp_conformance.harness import ShardedModule


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(named: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Collective: CPU copies with their shards joined, in one exchange for each group."""
    mine = {
        name: local(value.detach()).to("cpu", copy=True)
        for name, value in named.items()
        if value is not None
    }
    joined = dict(mine)
    groups: dict[dist.ProcessGroup, list[str]] = {}
    for name, value in named.items():
        if isinstance(value, DTensor):
            groups.setdefault(value.device_mesh.get_group(value.device_mesh.ndim - 1), []).append(
                name
            )
    for group, names in groups.items():
        ranks = [{name: mine[name] for name in names}] * group.size()
        dist.all_gather_object(ranks, ranks[0], group=group)
        for name in names:
            cut: Any = named[name]
            joined[name] = torch.cat([each[name] for each in ranks], cut.placements[-1].dim)
    return joined


class Tree(ShardedModule):
    """A model with FSDP modules in it, and the ways to look into it."""

    module: Any

    @property
    def units(self) -> dict[str, Any]:
        modules = self.module.named_modules()
        return {path: module for path, module in modules if isinstance(module, FSDPModule)}

    def full_state(self) -> dict[str, Tensor]:
        return whole(self.module.state_dict())

    def local_parameters(self, unit: str = "") -> list[Tensor]:
        state = self.units[unit]._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        return [local(p.sharded_param.detach()) for g in groups if g for p in g.fsdp_params]
