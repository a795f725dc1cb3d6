"""DistributedDataParallel, as a control: its numbers are right, and it shards nothing."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from fsdp_conformance.harness import (
    Adapter,
    Capability,
    Recipe,
    Refused,
    ShardedModule,
    Situation,
    Wording,
)

_BUFFER_SYNC = next(
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")  # The second is the older name.
    if name in inspect.signature(DistributedDataParallel).parameters
)
_SETTINGS: dict[str, Any] = {"find_unused_parameters": True, _BUFFER_SYNC: False}


class DdpSharded(ShardedModule):
    module: DistributedDataParallel

    def __init__(self, recipe: Recipe) -> None:
        self.plain = recipe.model().to(recipe.device)
        wrapped = DistributedDataParallel(self.plain, process_group=recipe.group, **_SETTINGS)
        super().__init__(wrapped, recipe)
        self._armed = False
        if scale := recipe.options.loss_scale:
            self.scaler = GradScaler(recipe.device.type, init_scale=scale)

    def original_name(self, name: str) -> str:
        return name.partition(".")[2]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._armed |= torch.is_grad_enabled()
        return super().forward(*args, **kwargs)

    def backward(self, loss: Tensor) -> None:
        if not self._armed:
            raise Refused("DDP reduces only the first backward after a forward")
        self._armed = False
        super().backward(loss)

    def full_state(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in self.state_dict().items()}

    def full_grads(self) -> dict[str, Tensor]:
        grads = {name: weight.grad for name, weight in self.optimized.items()}
        return {name: grad.to("cpu", copy=True) for name, grad in grads.items() if grad is not None}

    def no_sync(self) -> AbstractContextManager[object]:
        return self.module.no_sync()

    def clip_grad_norm(self, max_norm: float, norm_type: float) -> Tensor:
        norm: Tensor = nn.utils.clip_grad_norm_(self.module.parameters(), max_norm, norm_type)
        return norm

    def state_dict(self) -> dict[str, Any]:
        return self.plain.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.plain.load_state_dict(state)


class DdpAdapter(Adapter):
    """It takes full sharding and the units as asked, and does neither: that is its purpose."""

    name = "ddp"
    version = str(torch.__version__)
    capabilities = frozenset(
        {
            Capability.SUBGROUP,
            Capability.MESH,
            Capability.NO_SHARD,
            Capability.UNIT_PARAMETER_GROUPS,
            Capability.PARAMETER_GROUPS,
            Capability.PARTLY_FROZEN,
            Capability.LATE_OPTIMIZER,
            Capability.NO_SYNC,
            Capability.CLIP,
            Capability.AUTOCAST,
            Capability.LOSS_SCALING,
            Capability.STATE_DICT,
            Capability.LOAD_STATE_DICT,
        }
    )
    wording: Mapping[Situation, Wording] = {
        Situation.STATE_MISMATCH: Wording(RuntimeError, r"Error\(s\) in loading state_dict")
    }

    def shims(self, device_type: str) -> Sequence[str]:
        return [f"{name}={value}" for name, value in _SETTINGS.items()]

    def shard(self, recipe: Recipe) -> DdpSharded:
        return DdpSharded(recipe)
