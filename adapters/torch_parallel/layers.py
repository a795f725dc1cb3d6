"""Split layers and deal out experts, as DTensors, and join their parts again."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from fsdp_conformance.adapters.torch_parallel.meshes import from_each_rank, mesh_of
from fsdp_conformance.harness import Axis, Recipe, Split

SHIMS = (
    "layers are split by torch's parallelize_module, with use_local_output=False for parts that "
    "may be uneven. Tied weights are then tied again, and norms are left as they are without "
    "sequence parallelism",
)

_DIMENSIONS = {
    Split.COLUMNS: {"weight": 0, "bias": 0},
    Split.HEAD: {"weight": 0, "bias": 0},
    Split.ROWS: {"weight": 1},
    Split.VOCABULARY: {"weight": 0},
}


def _style(split: Split, sequence: bool) -> ParallelStyle | None:
    """A part stays a DTensor, since a plain tensor would be taken for an even one."""
    between, is_whole = (Shard(1) if sequence else Replicate()), not sequence
    match split:
        case Split.COLUMNS:
            return ColwiseParallel(input_layouts=between, use_local_output=False)
        case Split.HEAD:
            return ColwiseParallel(input_layouts=between, output_layouts=Replicate())
        case Split.ROWS:
            return RowwiseParallel(output_layouts=between, use_local_output=is_whole)
        case Split.VOCABULARY:
            return RowwiseParallel(
                input_layouts=Replicate(), output_layouts=between, use_local_output=is_whole
            )
        case Split.NORM:
            return SequenceParallel() if sequence else None


def split_layers(model: nn.Module, recipe: Recipe) -> None:
    """Apply `Recipe.tensor_parallel`, if there is one."""
    if (plan := recipe.tensor_parallel) is None:
        return
    names: dict[Tensor, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        names.setdefault(weight, []).append(name)
    mesh = mesh_of(recipe, Axis.TENSOR)
    for path, split in plan.splits.items():
        if style := _style(split, plan.sequence):
            parallelize_module(model.get_submodule(path), mesh, style, src_data_rank=None)
    for first, *others in names.values():
        for path, _, name in (each.rpartition(".") for each in others):
            setattr(model.get_submodule(path), name, model.get_parameter(first))


def deal_experts(model: nn.Module, recipe: Recipe, *, plain: bool = False) -> None:
    """Leave this rank its own of `Recipe.experts`: as DTensors, or as `plain` tensors."""
    for module in (each for path in recipe.experts for each in model.get_submodule(path).modules()):
        mesh = mesh_of(recipe, Axis.EXPERT)
        for name, weight in list(module.named_parameters(recurse=False)):
            own = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
            value = own.to_local() if plain else own
            module.register_parameter(name, nn.Parameter(value, weight.requires_grad))


def join_parts(named: Mapping[str, Tensor], recipe: Recipe) -> dict[str, Tensor]:
    """Collective: the whole tensors, from CPU copies of this rank's layers' parts and experts."""
    splits = recipe.tensor_parallel.splits if recipe.tensor_parallel else {}
    experts = tuple(f"{path}." for path in recipe.experts)
    cuts = {
        Axis.TENSOR: {
            f"{path}.{name}": dimension
            for path, split in splits.items()
            for name, dimension in _DIMENSIONS.get(split, {}).items()
        },
        Axis.EXPERT: {name: 0 for name in named if name.startswith(experts)},
    }
    joined = dict(named)
    for axis in filter(cuts.__contains__, recipe.model_axes()):
        mine = {name: joined[name] for name in cuts[axis] if name in joined}
        ranks = from_each_rank(mine, mesh_of(recipe, axis).get_group())
        for name in mine:
            parts = [each[name] for each in ranks if name in each]
            joined[name] = torch.cat(parts, cuts[axis][name])
    return joined
