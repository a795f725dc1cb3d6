"""Gradients of 2048 and 2 are accumulated in bfloat16 without sharding.

Shows on 2 ranks: FULL_SHARD: 2050.0
Shows on 2 ranks: NO_SHARD: 2048.0
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy

join()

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
