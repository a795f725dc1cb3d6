"""`sync_module_states` under 2 × 2 hybrid sharding, with a buffer that holds the rank.

Shows on 4 ranks with torch <2.13: buffers [0, 0, 2, 2]
Shows on 4 ranks with torch >=2.13: buffers [0, 0, 0, 0]
"""

import torch
import torch.distributed as dist
from _ranks import join, rank, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy

join("sim")  # FSDP syncs only on an accelerator.

layer = nn.Linear(2, 2)
layer.register_buffer("origin", torch.tensor([rank]))
FSDP(
    layer,
    device_id=rank,
    device_mesh=init_device_mesh("sim", (2, 2), mesh_dim_names=("replicate", "shard")),
    sharding_strategy=ShardingStrategy.HYBRID_SHARD,
    sync_module_states=True,
)
buffers = [None] * size
dist.all_gather_object(buffers, layer.origin.item())
print(f"buffers {buffers}")
dist.destroy_process_group()
