"""FSDP2's settings that must change no result. Those that act on different parts share a name."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule
from torch.distributed.tensor import Shard

from fsdp_conformance.harness import Recipe, Strategy, Wrapping


class Tuning(StrEnum):
    LAST_DIMENSION = "shard_placement_fn"
    SMALLER_GROUP = "reshard_after_forward as a number"
    IN_PLACE = "the default mesh, a resharded root, unpinned memory, and loading in place"
    PREFETCH = "explicit prefetching, asynchronous gathers and set_post_optim_event"
    REDUCTION = "sum reductions, with a group and buffers of their own"
    STATE = "flat, offloaded and broadcast optimizer states"
    HOOKS = "set_all_reduce_hook and set_custom_all_gather"


def suited(recipe: Recipe) -> list[Tuning]:
    shards = recipe.group.size() // (recipe.options.replicas or 1)
    full = recipe.options.strategy == Strategy.FULL and not recipe.options.reshard_to
    undivided = not recipe.model_axes()
    whole_world = recipe.group.size() == dist.get_world_size() and not recipe.options.replicas
    needs = {
        Tuning.LAST_DIMENSION: undivided and not recipe.shard_dimensions,
        Tuning.SMALLER_GROUP: undivided and full and shards > 2 and shards % 2 == 0,
        Tuning.IN_PLACE: undivided and full and whole_world and recipe.device.type != "cpu",
        Tuning.PREFETCH: recipe.device.type != "cpu",
    }
    return [each for each in Tuning if needs.get(each, True)]


def arguments(wrapping: Wrapping, mesh: DeviceMesh) -> dict[str, Any]:
    """Those of `fully_shard`."""
    match wrapping.options.tuning:
        case Tuning.LAST_DIMENSION:
            return {"shard_placement_fn": partial(_last_dimension, mesh.size(mesh.ndim - 1))}
        case Tuning.SMALLER_GROUP:
            return {"reshard_after_forward": 2}
        case Tuning.IN_PLACE:
            unpinned = {"offload_policy": CPUOffloadPolicy(pin_memory=False)}
            chosen = unpinned if wrapping.options.cpu_offload else {}
            return {"mesh": None, "reshard_after_forward": True, **chosen}
    return {}


def _last_dimension(ranks: int, weight: nn.Parameter) -> Shard | None:
    """The library cuts other dimensions than the first only evenly."""
    return None if weight.shape[-1] % ranks else Shard(-1)


def configure(model: Any, recipe: Recipe) -> None:
    """Once all units are made."""
    units: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for index, unit in enumerate(units):
        match recipe.options.tuning:
            case Tuning.PREFETCH:
                unit._set_unshard_async_op(True)
                unit.set_modules_to_forward_prefetch(units[index + 1 : index + 3])
                unit.set_modules_to_backward_prefetch(units[max(index - 2, 1) : index][::-1])
                unit.set_unshard_in_backward(not isinstance(unit, nn.Embedding))
            case Tuning.REDUCTION:
                unit.set_force_sum_reduction_for_comms(True)
                unit.set_allocate_memory_from_process_group_for_comm(True)
            case Tuning.HOOKS:
                own = {} if recipe.options.replicas else {"stream": _new_stream(recipe.device)}
                unit.set_all_reduce_hook(_negate_twice, **own)
                unit.set_custom_all_gather(_PlainGather())
    if recipe.options.tuning == Tuning.REDUCTION and _HAS_REDUCTION_SETTINGS:
        model.set_separate_reduce_scatter_group()
        model.set_reduce_scatter_max_input_buffers(2)


_HAS_REDUCTION_SETTINGS = hasattr(FSDPModule, "set_separate_reduce_scatter_group")


def _new_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()


def _negate_twice(reduced: Tensor) -> None:
    reduced.neg_().neg_()


class PlainBuffers:
    """How FSDP2 asks a custom collective for memory."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _PlainGather(PlainBuffers):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        return dist.all_gather_into_tensor(output_tensor, input_tensor, group, async_op)
