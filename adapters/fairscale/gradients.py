"""Reading, clipping and scaling gradients."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from fairscale.optim.grad_scaler import ShardedGradScaler
from torch import Tensor, nn

from fsdp_conformance.adapters.fairscale.tree import Tree
from fsdp_conformance.adapters.torch_parallel import from_each_rank
from fsdp_conformance.harness import Recipe


class Gradients(Tree):
    def __init__(self, root: nn.Module, recipe: Recipe) -> None:
        super().__init__(root, recipe)
        if scale := recipe.options.loss_scale:
            self.scaler = ShardedGradScaler(init_scale=scale, process_group=recipe.group)

    def no_sync(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.module.no_sync()
        return context

    def clip_grad_norm(self, max_norm: float, norm_type: float) -> Tensor:
        norm: Tensor = self.module.clip_grad_norm_(max_norm, norm_type)
        return norm

    def full_grads(self) -> dict[str, Tensor]:
        # fairscale has no way to whole gradients, so join the shards that the optimizer sees.
        held = {path: self.contents(path) for path in self.units}
        local = {
            tuple(shapes): weight.grad.detach().to("cpu", copy=True).flatten()
            for contents in held.values()
            for weight, shapes in contents
            if weight.grad is not None
        }
        grads: dict[str, Tensor] = {}
        ranks: dict[dist.ProcessGroup, list[dict[tuple[str, ...], Tensor]]] = {}
        for path, contents in held.items():
            if (group := self.units[path].process_group) not in ranks:
                ranks[group] = from_each_rank(local, group)
            for weight, shapes in contents:
                shards = [each.get(tuple(shapes)) for each in ranks[group]]
                if any(shard is not None for shard in shards):
                    grads |= _join(shards, weight, shapes)
        return grads


def _join(
    shards: list[Tensor | None], weight: Tensor, shapes: dict[str, torch.Size]
) -> dict[str, Tensor]:
    """The originals' gradients, from each rank's gradient of the `weight` that holds them."""
    filled = [torch.zeros(weight.numel()) if shard is None else shard for shard in shards]
    if wrong := [len(shard) for shard in filled if len(shard) != weight.numel()]:
        raise AssertionError(
            f"the shard of {', '.join(shapes)} has {weight.numel()} elements, "
            f"but its gradient has {wrong[0]}"
        )
    sizes = [shape.numel() for shape in shapes.values()]
    pieces = torch.cat(filled)[: sum(sizes)].split(sizes)
    return {name: piece.view(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
