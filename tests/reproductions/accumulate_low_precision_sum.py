"""Gradients of 2048 and 2 are accumulated in bfloat16 without sharding.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: FULL_SHARD: 2050.0
Shows on 2 ranks: NO_SHARD: 2048.0
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)

for strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD):
    model = FSDP(
        nn.Linear(2, 1, bias=False),
        device_id=torch.device("cpu"),
        sharding_strategy=strategy,
        mixed_precision=MixedPrecision(torch.bfloat16),
    )
    for value in (2048.0, 2.0):
        model(torch.full((2,), value)).sum().backward()
    print(f"{strategy.name}: {next(model.parameters()).grad[0].item()}")
dist.barrier()
dist.destroy_process_group()
