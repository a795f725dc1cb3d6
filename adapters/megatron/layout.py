"""The library's arguments for where things go: meshes and units."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdp_conformance.adapters.torch_parallel import shard_axis
from fsdp_conformance.harness import ClassPolicy, Recipe, Refused

SHIMS = (
    "listed units are given as a class whose instances are just those modules, since the library "
    "chooses units by class",
    "the root is a unit only where none is listed, since the library ignores units inside another",
)


def mesh_arguments(recipe: Recipe) -> dict[str, Any]:
    """Collective. The library needs a tensor-parallel dimension, even one of a single rank."""
    group, kind = recipe.group, recipe.device.type
    arguments: dict[str, Any] = {"dp_shard_dim": "shard", "tp_dim": "tensor"}
    if recipe.experts:
        arguments |= _expert_arguments(recipe)
    if recipe.tensor_parallel:
        mesh, arguments["dp_shard_dim"] = recipe.mesh, shard_axis(recipe)
        if recipe.options.replicas:
            arguments |= {"dp_outer_dim": "replicate", "hybrid_fsdp_group": group}
    elif replicas := recipe.options.replicas:
        if group.size() != dist.get_world_size():
            raise Refused("a hybrid mesh spans the whole world")
        shape = (replicas, group.size() // replicas, 1)
        mesh = init_device_mesh(kind, shape, mesh_dim_names=("replicate", "shard", "tensor"))
        arguments |= {"dp_outer_dim": "replicate", "hybrid_fsdp_group": group}
    else:
        alone = dist.new_group([dist.get_rank()], use_local_synchronization=True)
        ranks = [[rank] for rank in dist.get_process_group_ranks(group)]
        mesh = DeviceMesh.from_group(
            [group, alone], kind, ranks, mesh_dim_names=("shard", "tensor")
        )
    return arguments | {"device_mesh": mesh}


def _expert_arguments(recipe: Recipe) -> dict[str, Any]:
    """Their mesh needs the same names. The library takes what lies under `experts` for one."""
    if recipe.tensor_parallel:
        raise Refused("the adapter does not split layers beside experts")
    assert recipe.mesh is not None
    names = (*(recipe.mesh.mesh_dim_names or ()), "tensor")
    mesh = init_device_mesh(recipe.device.type, (*recipe.mesh.shape, 1), mesh_dim_names=names)
    if not recipe.options.replicas:
        return {"expt_device_mesh": mesh}
    same_experts = mesh["replicate", "shard"]._flatten().get_group()
    return {"expt_device_mesh": mesh, "hybrid_fsdp_expt_group": same_experts}


def unit_classes(model: nn.Module, recipe: Recipe) -> Sequence[type]:
    if isinstance(recipe.units, ClassPolicy):
        return recipe.units.classes
    chosen = {id(model.get_submodule(path)) for path in recipe.unit_paths() or [""]}

    class Chosen(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return id(instance) in chosen

    return [Chosen("Unit", (nn.Module,), {})]
