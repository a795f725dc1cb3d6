"""Device meshes for torch's libraries."""

from __future__ import annotations

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdp_conformance.harness import Recipe, Refused


def hybrid_mesh(recipe: Recipe) -> DeviceMesh:
    """Collective: replicas by shards."""
    size, replicas = recipe.group.size(), recipe.options.replicas or 1
    if size != dist.get_world_size():
        raise Refused("a hybrid mesh spans the whole world")
    shape = (replicas, size // replicas)
    return init_device_mesh(recipe.device.type, shape, mesh_dim_names=("replicate", "shard"))
