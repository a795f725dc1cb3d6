"""torch's own tensor, pipeline and context parallelism, for any library that goes with them."""

from fsdp_conformance.adapters.torch_parallel.context import SplitContext
from fsdp_conformance.adapters.torch_parallel.layers import (
    SHIMS,
    deal_experts,
    join_parts,
    split_layers,
)
from fsdp_conformance.adapters.torch_parallel.meshes import (
    from_each_rank,
    mesh_of,
    shard_axis,
    shard_mesh,
)
from fsdp_conformance.adapters.torch_parallel.pipeline import Pipelined, keep_own_stages

__all__ = [
    "SHIMS",
    "Pipelined",
    "SplitContext",
    "deal_experts",
    "from_each_rank",
    "join_parts",
    "keep_own_stages",
    "mesh_of",
    "shard_axis",
    "shard_mesh",
    "split_layers",
]
