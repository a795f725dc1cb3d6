"""The parts of a recipe's mesh."""

from __future__ import annotations

import io
import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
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
    _Pickler(buffer := io.BytesIO()).dump(value)
    values = [b""] * group.size()
    dist.all_gather_object(values, buffer.getvalue(), group=group)
    return [*map(pickle.loads, values)]


class _Pickler(pickle.Pickler):
    """Takes a plain tensor's bytes. torch would write and read a checkpoint for each."""

    def reducer_override(self, value: object) -> Any:
        if not (type(value) is Tensor and value.is_cpu and value.layout == torch.strided):
            return NotImplemented
        if not (value.numel() and value.untyped_storage().nbytes()):  # It may have been freed.
            return NotImplemented
        flat = value.detach().clone(memory_format=torch.contiguous_format).view(-1)
        return _tensor, (bytearray(flat.view(torch.uint8).numpy().data), value.dtype, value.shape)


def _tensor(data: bytearray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape)
