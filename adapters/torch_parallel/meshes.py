"""The parts of a recipe's mesh."""

from __future__ import annotations

from typing import TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fsdp_conformance.harness import Axis, Recipe

T = TypeVar("T")


def mesh_of(recipe: Recipe, *axes: str) -> DeviceMesh:
    assert recipe.mesh is not None
    return recipe.mesh[tuple(map(str, axes))]


def shard_axis(recipe: Recipe) -> str:
    """Collective: the dimension along which all but the experts are sharded. Where ranks with other
    experts or positions share them too, it is added to the mesh."""
    further = [axis for axis in recipe.model_axes() if axis in (Axis.EXPERT, Axis.CONTEXT)]
    if not further:
        return Axis.SHARD.value
    mesh_of(recipe, Axis.SHARD, *further)._flatten("dense")
    return "dense"


def shard_mesh(recipe: Recipe, *, of_experts: bool = False) -> DeviceMesh:
    """Collective: replicas by shards. torch needs it cut from the mesh that divides the model."""
    replicas = [Axis.REPLICATE] * bool(recipe.options.replicas)
    return mesh_of(recipe, *replicas, Axis.SHARD if of_experts else shard_axis(recipe))


def from_each_rank(value: T, group: dist.ProcessGroup) -> list[T]:
    """Collective."""
    values = [value] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values
