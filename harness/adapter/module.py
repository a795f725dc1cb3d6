"""The usual training loop, for libraries that hand back a module and let the user step."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from fsdp_conformance.harness.adapter.base import Sharded
from fsdp_conformance.harness.adapter.recipe import Recipe


class ShardedModule(Sharded):
    """Leaves only `full_state` and `full_grads` to write."""

    scaler: GradScaler | None = None
    """Set it where `Options.loss_scale` asks for one."""

    def __init__(self, module: nn.Module, recipe: Recipe) -> None:
        """Keeps both as attributes, and builds the optimizer from the module's parameters."""
        self.module = module
        self.recipe = recipe
        self.rebuild_optimizer()

    def original_name(self, name: str) -> str:
        """A name from `module.named_parameters`, without what the library has put into it."""
        return name

    def rebuild_optimizer(self) -> None:
        named = [(self.original_name(name), p) for name, p in self.module.named_parameters()]
        self.optimized = dict(named)
        """The optimizer's parameters, by name."""
        self._optimizer = self.recipe.build_optimizer(named) if named else None

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The one from the recipe."""
        if self._optimizer is None:
            raise RuntimeError("the model has no parameters, so it has no optimizer")
        return self._optimizer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def root_module(self) -> nn.Module:
        return self.module

    def call_method(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        return attrgetter(path)(self.module)(*args, **kwargs)

    def backward(self, loss: Tensor) -> None:
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def step(self) -> None:
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()

    def loss_scale(self) -> float:
        return self.scaler.get_scale() if self.scaler else 1.0

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none=set_to_none)

    def train(self, mode: bool = True) -> None:
        self.module.train(mode)

    def set_trainable(self, unit: str, trainable: bool) -> None:
        modules = reversed(list(self.module.named_modules()))  # A wrapper wins over its module.
        paths = {self.original_name(path): module for path, module in modules}
        paths[unit].requires_grad_(trainable)
