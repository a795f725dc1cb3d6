"""Two forwards are followed by two backwards. The gradient should be 4.

Shows on 2 ranks: FULL_SHARD: backward needs a freed weight
Shows on 2 ranks: NO_SHARD: gradient 3
"""

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy

join()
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
