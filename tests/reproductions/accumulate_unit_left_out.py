"""A unit runs under `no_sync`, and the step's last pass leaves it out. Its mean gradient is 2.

Shows on 2 ranks: FULL_SHARD: All sharded parameters that received a gradient
Shows on 2 ranks: NO_SHARD: gradient [1.0, 1.0]
"""

from functools import partial

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import (
    ShardingStrategy,
)

join()


class Outer(nn.Module):
    def __init__(self, shard):
        super().__init__()
        self.inner = shard(nn.Linear(2, 1, bias=False))
        self.gate = nn.Parameter(torch.ones(2))

    def forward(self, x, skip):
        return self.gate * x if skip else self.gate.sum() + self.inner(x)


for strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD):
    shard = partial(FSDP, device_id=torch.device("cpu"), sharding_strategy=strategy)
    model, x = shard(Outer(shard)), torch.full((2,), 2.0 * rank + 1)
    with model.no_sync():
        model(x, skip=False).sum().backward()
    try:
        model(x, skip=True).sum().backward()
        print(f"{strategy.name}: gradient {next(model.inner.parameters()).grad.tolist()}")
    except AssertionError as error:
        print(f"{strategy.name}: {error}")
dist.barrier()
dist.destroy_process_group()
