"""Hybrid sharding with one rank in each replica. The mean gradient is 2.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: gradient [0.5, 0.5]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)

model = FSDP(
    nn.Linear(2, 1, bias=False),
    device_id=torch.device("cpu"),
    device_mesh=init_device_mesh("cpu", (size, 1), mesh_dim_names=("replicate", "shard")),
    sharding_strategy=ShardingStrategy.HYBRID_SHARD,
)
model(torch.full((2,), 2.0 * rank + 1)).sum().backward()
print(f"gradient {next(model.parameters()).grad.tolist()}")
dist.barrier()
dist.destroy_process_group()
