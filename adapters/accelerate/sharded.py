"""A prepared model. All that accelerate has a call for goes through it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from accelerate.utils import load_fsdp_model, save_fsdp_model
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_conformance.adapters.accelerate.preparing import Prepared
from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Sharded
from fsdp_conformance.adapters.torch_like import TorchLikeAdapter, TorchLikeSharded
from fsdp_conformance.harness import ShardedModule


class _Calls(ShardedModule):
    module: Any

    def _adopt(self, prepared: Prepared) -> None:
        self.accelerator, self._wrapper = prepared.accelerator, prepared.optimizer
        self.scaler = self.accelerator.scaler

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss)

    def step(self) -> None:
        self._wrapper.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._wrapper.zero_grad(set_to_none)

    def no_sync(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.accelerator.no_sync(self.module)
        return context

    def clip_grad_norm(self, max_norm: float, norm_type: float) -> Tensor:
        norm: Tensor = self.accelerator.clip_grad_norm_(
            self.module.parameters(), max_norm, norm_type
        )
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def rank0_state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self.accelerator.get_state_dict(self.module)
        return state

    def save_shards(self, directory: Path, optimizer: bool) -> None:
        if optimizer:
            self.accelerator.save_state(directory)
        else:
            plugin = self.accelerator.state.fsdp_plugin
            save_fsdp_model(plugin, self.accelerator, self.module, directory)

    def load_shards(self, directory: Path, optimizer: bool) -> None:
        if optimizer:
            self.accelerator.load_state(directory)
        else:
            plugin = self.accelerator.state.fsdp_plugin
            load_fsdp_model(plugin, self.accelerator, self.module, directory)

    def save_whole(self, directory: Path) -> None:
        self.accelerator.save_state(directory)

    def load_whole(self, directory: Path) -> None:
        self.accelerator.load_state(directory)


class OverFsdp2(_Calls, Fsdp2Sharded):
    def __init__(self, prepared: Prepared) -> None:
        super().__init__(prepared.model, prepared.recipe)
        self._adopt(prepared)


class OverFsdp1(_Calls, TorchLikeSharded):
    def __init__(self, torch_adapter: TorchLikeAdapter, prepared: Prepared) -> None:
        super().__init__(torch_adapter, prepared.model, prepared.recipe)
        self._adopt(prepared)
