"""Reading, reducing, clipping and scaling gradients."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from fsdp_conformance.adapters.torch_like.tree import Tree
from fsdp_conformance.adapters.torch_parallel import from_each_rank, join_parts
from fsdp_conformance.harness import Capability, Recipe, ReductionHook

if TYPE_CHECKING:
    from fsdp_conformance.adapters.torch_like import TorchLikeAdapter

CAPABILITIES = (
    Capability.NO_SYNC,
    Capability.CLIP,
    Capability.REDUCTION_HOOK,
    Capability.LOSS_SCALING,
)


class Gradients(Tree):
    def __init__(self, adapter: TorchLikeAdapter, root: nn.Module, recipe: Recipe) -> None:
        super().__init__(adapter, root, recipe)
        if scale := recipe.options.loss_scale:
            scaler = getattr(adapter.api, "ShardedGradScaler", ShardedGradScaler)
            self.scaler = scaler(recipe.device.type, init_scale=scale, process_group=recipe.group)

    def no_sync(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.module.no_sync()
        return context

    def clip_grad_norm(self, max_norm: float, norm_type: float) -> Tensor:
        norm: Tensor = self.module.clip_grad_norm_(max_norm, norm_type)
        return norm

    def step_in_backward(self) -> None:
        # Only now, since the package warns as it is imported.
        from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward

        factory: Any = self.recipe.optimizer
        _apply_optimizer_in_backward(factory, self.optimized.values(), {}, register_hook=False)

    def reduce_with(self, hook: ReductionHook) -> None:
        def reduce(group: dist.ProcessGroup, grads: Tensor, shard: Tensor | None = None) -> None:
            hook(grads, shard, group)

        self.module.register_comm_hook(self.recipe.group, reduce)

    def full_grads(self) -> dict[str, Tensor]:
        # FSDP's own way to whole gradients needs use_orig_params, and gathers and frees the
        # parameters too, which could mend a fault. So join the shards that the optimizer sees.
        local = {
            name: weight.grad.detach().to("cpu", copy=True)
            for name, weight in self.optimized.items()
            if weight.grad is not None
        }
        grads: dict[str, Tensor] = {}
        groups: dict[dist.ProcessGroup, list[dict[str, Tensor]]] = {}
        for path, unit in self.units.items():
            if (flat := unit._flat_param) is None:
                continue
            if (group := unit.process_group) not in groups:
                groups[group] = from_each_rank(local, group)
            grads.update(self._join(f"{path}." if path else "", flat, groups[group], local))
        return join_parts(grads | local, self.recipe)

    def _join(
        self, prefix: str, flat: Any, ranks: list[dict[str, Tensor]], local: dict[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Take one unit's shards out of `local`, and yield its whole gradients."""
        shapes = {
            prefix + name: shape for name, shape in zip(flat._fqns, flat._shapes, strict=True)
        }
        # Each parameter lies in the order of its own memory.
        plain = [torch.empty(shape, device="meta").stride() for shape in shapes.values()]
        strides = dict(zip(shapes, getattr(flat, "_strides", plain), strict=True))
        sizes = [shape.numel() for shape in shapes.values()]
        if self.adapter.use_orig_params:
            stored = dict(zip(shapes, sizes, strict=True))
        else:
            stored = {f"{prefix}_flat_param": sum(sizes)}
        mine = {name: local.pop(name).flatten() for name in stored if name in local}
        for name, size in stored.items():
            if not (shards := [each[name].flatten() for each in ranks if name in each]):
                continue
            # Without sharding each rank has the whole. A single element may be mere padding.
            is_whole = name in mine and len(mine[name]) >= size > 1
            whole = (mine[name] if is_whole else torch.cat(shards))[:size]
            pieces = [whole] if name in shapes else whole.split(sizes)
            for each, piece in zip([name] if name in shapes else shapes, pieces, strict=True):
                yield each, piece.as_strided(shapes[each], strides[each])
