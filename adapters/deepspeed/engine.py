"""The engine's training loop, and passive ways to read its weights and gradients."""

from __future__ import annotations

from typing import Any

import deepspeed
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from torch import Tensor, nn
from torch.nn import functional

from fsdp_conformance.adapters.deepspeed import config, process
from fsdp_conformance.harness import Recipe, Sharded


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


class Engine(Sharded):
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.model = recipe.model()
        self._mastered = {id(weight) for weight in self.model.parameters() if weight.requires_grad}
        """The parameters that get a master: those that are trainable at the start."""
        settings = config.build(self.model, recipe.options)
        mpu = process.join(recipe.device, recipe.group)
        with process.linear_as(functional.linear):
            if not config.casts_parameters(self.model, recipe.options):
                deepspeed.zero.Init(self.model, recipe.group, config_dict_or_path=settings, mpu=mpu)
                self.model.to(recipe.device)  # The buffers, which the engine now leaves alone.
            self.engine, self.optimizer, _, _ = deepspeed.initialize(
                model=self.model,
                optimizer=recipe.build_optimizer(self.model.named_parameters()),
                mpu=mpu,
                config=settings,
            )
            self._linear = functional.linear

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with process.linear_as(self._linear):
            return self.engine(*args, **kwargs)

    def backward(self, loss: Tensor) -> None:
        with process.linear_as(self._linear):  # Checkpointed modules run their forward again.
            self.engine.backward(loss)

    def step(self) -> None:
        self.engine.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        # The engine's method of this name does not reach the shards of the gradients.
        self.optimizer.zero_grad(set_to_none=set_to_none)

    def train(self, mode: bool = True) -> None:
        self.engine.train(mode)

    def set_trainable(self, unit: str, trainable: bool) -> None:
        self.model.get_submodule(unit).requires_grad_(trainable)

    def loss_scale(self) -> float:
        return float(self.optimizer.loss_scale)

    def full_state(self) -> dict[str, Tensor]:
        return {
            name: _copy(self._whole(value) if isinstance(value, nn.Parameter) else value)
            for name, value in self.model.state_dict(keep_vars=True).items()
        }

    def has_master(self, weight: nn.Parameter) -> bool:
        """The library hands out a master only while its parameter is trainable."""
        return id(weight) in self._mastered and weight.requires_grad

    def _whole(self, weight: Any) -> Tensor:
        """Collective. Unlike the library's gathering, this leaves the parameter as it is."""
        if self.has_master(weight):
            master: Tensor = safe_get_full_fp32_param(weight)
            return master
        shard: Tensor = weight.ds_tensor.to(self.recipe.device)
        joined = shard.new_empty(self.recipe.group.size(), shard.numel())
        dist.all_gather(list(joined), shard, group=self.recipe.group)
        whole: Tensor = joined.flatten()[: weight.ds_numel].view(weight.ds_shape)
        return whole

    def full_grads(self) -> dict[str, Tensor]:
        grads = {
            name: safe_get_full_grad(weight)
            for name, weight in self.model.named_parameters()
            if self.has_master(weight)
        }
        return {name: _copy(grad) for name, grad in grads.items() if grad is not None}

    def close(self) -> None:
        self.engine.destroy()
        process.forget_groups()
