"""A model that Fabric has set up. All that Fabric has a call for goes through it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from lightning.fabric import Fabric
from lightning.fabric.accelerators import CUDAAccelerator
from lightning.fabric.strategies import FSDPStrategy
from torch import Tensor

from fsdp_conformance.adapters.lightning import strategy
from fsdp_conformance.adapters.torch_like import TorchLikeAdapter, TorchLikeSharded
from fsdp_conformance.harness import Capability, Loop, Recipe

CAPABILITIES = (
    *(Capability.LOCAL_PARAMETERS, Capability.KEEPS_ROOT_GATHERED, Capability.GRADIENT_BUFFER),
    *(Capability.UNIT_PARAMETER_GROUPS, Capability.PARAMETER_GROUPS, Capability.PARTLY_FROZEN),
    *(Capability.FREEZE_LATER, Capability.LATE_OPTIMIZER, Capability.REENTRANT_CHECKPOINT),
    *(Capability.NO_SYNC, Capability.CLIP, Capability.CASTS_INPUTS),
    *(Capability.STATE_DICT, Capability.RANK0_STATE_DICT, Capability.LOAD_STATE_DICT),
    *(Capability.OPTIMIZER_STATE, Capability.RESHARD_UNITS),
    *(Capability.MOVES_INPUTS, Capability.NO_DEFAULT_SYNC, Capability.LOW_MEMORY_START),
)
SHIMS = ("state dicts in memory, and loading them, are torch's calls on the wrapped model",)


class _OnSim(strategy.AnyDevice, CUDAAccelerator):  # type: ignore[misc]
    pass


class FabricSharded(TorchLikeSharded):
    """`module` is torch's wrapper, inside Fabric's."""

    def __init__(self, torch_adapter: TorchLikeAdapter, recipe: Recipe) -> None:
        model = recipe.model()
        chosen = FSDPStrategy(**strategy.arguments(model, recipe))
        self.fabric = Fabric(
            accelerator="cuda", strategy=chosen, precision=strategy.precision(recipe)
        )
        if recipe.device.type == "sim":
            chosen.accelerator = self.fabric._accelerator = _OnSim()
        strategy.set_scaler(chosen.precision, recipe)
        self.fabric.launch()
        self.model = self.fabric.setup_module(model)
        super().__init__(torch_adapter, self.model._forward_module, recipe)
        self.scaler = chosen.precision.scaler

    def rebuild_optimizer(self) -> None:
        super().rebuild_optimizer()
        self._wrapper: Any = self.optimized and self.fabric.setup_optimizers(self.optimizer)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def backward(self, loss: Tensor) -> None:
        self.fabric.backward(loss)

    def step(self) -> None:
        self._wrapper.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._wrapper.zero_grad(set_to_none=set_to_none)

    def no_sync(self, enabled: bool = True) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.fabric.no_backward_sync(self.model, enabled)
        return context

    def clip_grad_norm(self, max_norm: float, norm_type: float) -> Tensor:
        norm: Tensor = self.fabric.clip_gradients(
            self.model, self._wrapper, max_norm=max_norm, norm_type=norm_type
        )
        return norm

    def _state(self, optimizer: bool) -> dict[str, Any]:
        return {"model": self.model} | ({"optimizer": self._wrapper} if optimizer else {})

    def save_shards(self, directory: Path, optimizer: bool) -> None:
        directory.mkdir(exist_ok=True)
        self.fabric.save(directory / strategy.CHECKPOINT, self._state(optimizer))

    def load_shards(self, directory: Path, optimizer: bool) -> None:
        self.fabric.load(directory / strategy.CHECKPOINT, self._state(optimizer))

    def save_whole(self, directory: Path) -> None:
        self.save_shards(directory, optimizer=True)  # The strategy knows which kind.

    def load_whole(self, directory: Path) -> None:
        self.load_shards(directory, optimizer=True)


def fit(sharded: FabricSharded, loop: Loop) -> dict[str, Tensor]:
    if loop.resume_from:
        sharded.load_shards(loop.resume_from, optimizer=True)
    for number, batch in enumerate(loop.batches, 1):
        steps = number % loop.accumulate == 0
        with sharded.no_sync(enabled=not steps):
            sharded.backward(loop.loss(sharded.forward(*batch)) / loop.accumulate)
        if steps:
            if loop.max_norm:
                sharded.clip_grad_norm(loop.max_norm, 2.0)
            sharded.step()
            sharded.zero_grad()
    if loop.save_to:
        sharded.save_shards(loop.save_to, optimizer=True)
    state = sharded.full_state()
    sharded.close()
    return state
