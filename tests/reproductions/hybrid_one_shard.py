"""Hybrid sharding with one rank in each replica. The mean gradient is 2.

Shows on 2 ranks: gradient [0.5, 0.5]
"""

import torch
import torch.distributed as dist
from _ranks import join, rank, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy

join()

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
