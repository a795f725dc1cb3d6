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
SHIMS = (
    "clip_grad_norm_ takes one mesh, so with several, or with stages, the adapter joins their "
    "results of get_total_norm and calls clip_grads_with_norm_ for each",
)


def _plain(norm: Tensor) -> Tensor:
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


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
        if self.recipe.options.cpu_offload and "gloo" not in dist.get_backend(self.recipe.group):
            raise Refused("reducing over offloaded gradients needs a CPU backend in the group")

    def full_grads(self) -> dict[str, Tensor]:
        # A rank without a gradient still joins the exchange, in case another rank has one.
        grads = {
            name: torch.zeros_like(weight) if weight.grad is None else weight.grad
            for name, weight in self.optimized.items()
            if weight.requires_grad or weight.grad is not None
        }
        return self.of_all_stages(whole(grads))

    def no_sync(self) -> AbstractContextManager[object]:
        return _switched_off(self.module.set_requires_gradient_sync)

    def no_replica_sync(self) -> AbstractContextManager[object]:
        return _switched_off(self.module.set_requires_all_reduce)

    def clip_grad_norm(self, max_norm: float, norm_type: float) -> Tensor:
        self._require_backend_for_gradients()
        meshes: dict[object, list[Any]] = {}
        for weight in self.module.parameters() if self.recipe.model_axes() else ():
            if weight.grad is not None:
                meshes.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
        if len(meshes) > 1 or self.recipe.pipeline:
            return self._clip_by_mesh(meshes, max_norm, norm_type)
        return _plain(nn.utils.clip_grad_norm_(self.module.parameters(), max_norm, norm_type))

    def _clip_by_mesh(
        self, meshes: dict[object, list[Any]], max_norm: float, norm_type: float
    ) -> Tensor:
        grads = [[weight.grad for weight in each] for each in meshes.values()]
        norms = [_plain(nn.utils.get_total_norm(each, norm_type)) for each in grads]
        own = torch.linalg.vector_norm(torch.stack(norms), norm_type)
        stages = self.of_all_stages({str(dist.get_rank()): own.cpu()})
        norm: Tensor = torch.linalg.vector_norm(torch.stack([*stages.values()]), norm_type).to(own)
        for each in meshes.values():
            nn.utils.clip_grads_with_norm_(each, max_norm, norm)
        return norm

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
