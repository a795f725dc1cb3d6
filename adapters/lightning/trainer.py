"""One `Trainer.fit`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import FSDPStrategy
from torch import Tensor, nn

from fsdp_conformance.adapters.lightning import strategy
from fsdp_conformance.adapters.torch_like import TorchLikeAdapter, TorchLikeSharded
from fsdp_conformance.harness import Loop, Recipe


class _OnSim(strategy.AnyDevice, CUDAAccelerator):  # type: ignore[misc]
    pass


class _Task(LightningModule):  # type: ignore[misc]
    """It is the root unit, and so manages what the model's own root would."""

    def __init__(self, model: nn.Module, recipe: Recipe, loop: Loop) -> None:
        super().__init__()
        self.model = model
        self._recipe = recipe
        self._loss = loop.loss

    def training_step(self, batch: tuple[Tensor, ...], index: int) -> Tensor:
        return self._loss(self.model(*batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._recipe.optimizer(self.parameters())


def of_the_model(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix("model."): value for name, value in state.items()}


def fit(torch_adapter: TorchLikeAdapter, recipe: Recipe, loop: Loop) -> dict[str, Tensor]:
    model = recipe.model()
    trainer = Trainer(
        accelerator=_OnSim() if recipe.device.type == "sim" else "cuda",
        strategy=FSDPStrategy(**strategy.arguments(model, recipe)),
        precision=strategy.precision(recipe),
        accumulate_grad_batches=loop.accumulate,
        gradient_clip_val=loop.max_value,
        gradient_clip_algorithm="value",
        max_epochs=2 if loop.resume_from else 1,  # The checkpoint has counted the first.
        use_distributed_sampler=False,
        barebones=True,
    )
    strategy.set_scaler(trainer.precision_plugin, recipe)
    resumed = loop.resume_from and loop.resume_from / strategy.CHECKPOINT
    data: Any = list(loop.batches)
    batches = torch.utils.data.DataLoader(data, batch_size=None)
    trainer.fit(_Task(model, recipe, loop), batches, ckpt_path=resumed)
    if loop.save_to:
        trainer.save_checkpoint(loop.save_to / strategy.CHECKPOINT)
    wrapped = TorchLikeSharded(
        torch_adapter, trainer.strategy.model, recipe.with_optimizer(trainer.optimizers[0])
    )
    state = of_the_model(wrapped.full_state())
    wrapped.close()
    return state
