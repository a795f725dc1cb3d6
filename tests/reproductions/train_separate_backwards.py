"""Two forwards are followed by two backwards. The gradient should be 4.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: FULL_SHARD: backward needs a freed weight
Shows on 2 ranks: NO_SHARD: gradient 3
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)
x = torch.full((2,), 1.0 + 2 * rank)


def product(w, x):
    """`w * x`, whose backward raises instead of reading freed memory."""

    def guard(_):
        if w.untyped_storage().nbytes() == 0:
            raise RuntimeError("backward needs a freed weight")

    y = w * x
    y.grad_fn.register_prehook(guard)
    return y


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return product(self.w, x)


for strategy in (ShardingStrategy.NO_SHARD, ShardingStrategy.FULL_SHARD):
    model = FSDP(Scale(), sharding_strategy=strategy, device_id=torch.device("cpu"))
    try:
        for output in [model(x), model(x)]:
            output.sum().backward()
        print(f"{strategy.name}: gradient {next(model.parameters()).grad[0]:g}")
    except RuntimeError as error:
        print(f"{strategy.name}: {error}")
dist.destroy_process_group()
