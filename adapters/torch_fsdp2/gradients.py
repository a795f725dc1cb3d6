"""Reading, reducing, clipping and scaling gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from fsdp_conformance.adapters.torch_fsdp2.tree import Tree, whole
from fsdp_conformance.adapters.torch_fsdp2.tunings import PlainBuffers
from fsdp_conformance.harness import Capability, Recipe, ReductionHook, Refused

CAPABILITIES = (
    Capability.NO_SYNC,
    Capability.NO_REPLICA_SYNC,
    Capability.CLIP,
    Capability.PLAIN_CLIP,
    Capability.GRADIENT_DIVISOR,
    Capability.STEP_IN_BACKWARD,
    Capability.REDUCTION_HOOK,
    Capability.LOSS_SCALING,
)


class _HookedReduction(PlainBuffers):
    """What `set_custom_reduce_scatter` takes."""

    def __init__(self, hook: ReductionHook) -> None:
        self._hook = hook

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: Any,
        op: Any,
        async_op: bool = False,
    ) -> None:
        if op != dist.ReduceOp.AVG:
            raise Refused("a custom reduction does not take over the division in this dtype")
        self._hook(input_tensor, output_tensor, group)


@contextmanager
def _switched_off(switch: Callable[[bool], None]) -> Iterator[None]:
    switch(False)
    try:
        yield
    finally:
        switch(True)


class Gradients(Tree):
    def __init__(self, root: nn.Module, recipe: Recipe) -> None:
        super().__init__(root, recipe)
        self._hooks: list[RemovableHandle] = []
        if scale := recipe.options.loss_scale:
            self._require_backend_for_gradients()
            self.scaler = GradScaler(recipe.device.type, init_scale=scale)

    def _require_backend_for_gradients(self) -> None:
        if self.recipe.options.cpu_offload and dist.get_backend(self.recipe.group) != "gloo":
            raise Refused("reducing over offloaded gradients needs a CPU backend in the group")

    def full_grads(self) -> dict[str, Tensor]:
        # A rank without a gradient still joins the exchange, in case another rank has one.
        return whole(
            {
                name: torch.zeros_like(weight) if weight.grad is None else weight.grad
                for name, weight in self.optimized.items()
            }
        )

    def no_sync(self) -> AbstractContextManager[object]:
        return _switched_off(self.module.set_requires_gradient_sync)

    def no_replica_sync(self) -> AbstractContextManager[object]:
        return _switched_off(self.module.set_requires_all_reduce)

    def clip_grad_norm(self, max_norm: float, norm_type: float) -> Tensor:
        self._require_backend_for_gradients()
        norm: Tensor = nn.utils.clip_grad_norm_(self.module.parameters(), max_norm, norm_type)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def step_in_backward(self) -> None:
        def step(optimizer: torch.optim.Optimizer, _: Tensor) -> None:
            optimizer.step()
            optimizer.zero_grad()

        for weight in self.optimized.values():
            hook = partial(step, self.recipe.optimizer([weight]))
            self._hooks.append(weight.register_post_accumulate_grad_hook(hook))

    def close(self) -> None:
        # Each ties a parameter to its optimizer, in a cycle through autograd's C++ objects.
        for hook in self._hooks:
            hook.remove()

    def reduce_with(self, hook: ReductionHook) -> None:
        for unit in self.units.values():
            unit.set_custom_reduce_scatter(_HookedReduction(hook))
