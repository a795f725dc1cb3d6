"""Without sharding, a unit is prefetched and left out. Its gradients should add up to 2 + 2.

Shows on 2 ranks: after the idle pass the unit holds a Tensor
Shows on 2 ranks with torch <2.16: the optimizer's parameter has the gradient tensor([[0., 0.]])
Shows on 2 ranks with torch >=2.16: backward failed: Output 0 of View is a view
"""

from functools import partial

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy

join()


class Outer(nn.Module):
    def __init__(self, shard):
        super().__init__()
        self.inner = shard(nn.Linear(2, 1, bias=False))
        self.gate = nn.Parameter(torch.ones(2))

    def forward(self, x, skip=False):
        return self.gate * x if skip else self.gate.sum() + self.inner(x)


shard = partial(
    FSDP,
    device_id=torch.device("cpu"),
    sharding_strategy=ShardingStrategy.NO_SHARD,
    forward_prefetch=True,
    use_orig_params=True,
)
model, x = shard(Outer(shard)), torch.full((2,), 2.0 * rank + 1)
weight = model.inner.weight
model(x).sum().backward()
model(x, skip=True).sum().backward()
print(f"after the idle pass the unit holds a {type(model.inner.weight).__name__}")
try:
    model(x).sum().backward()
    print(f"the optimizer's parameter has the gradient {weight.grad}")
except RuntimeError as error:
    print(f"backward failed: {error}")
dist.barrier()
dist.destroy_process_group()
