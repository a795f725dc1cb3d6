"""Under CPU offload, the second step leaves out a unit. It should then have no gradient.

Shows on 2 ranks: use_orig_params=False: the unit that was left out has the gradient [2.0]
"""

from functools import partial

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import (
    CPUOffload,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")  # FSDP offloads only from an accelerator.


class Outer(nn.Module):
    def __init__(self, shard):
        super().__init__()
        self.inner = shard(nn.Linear(2, 1, bias=False))
        self.gate = nn.Parameter(torch.ones(2))

    def forward(self, x, skip):
        return self.gate * x if skip else self.gate.sum() + self.inner(x)


for original in (False, True):
    shard = partial(FSDP, device_id=rank, cpu_offload=CPUOffload(True), use_orig_params=original)
    model = shard(Outer(shard))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    for skip in (False, True):
        optimizer.zero_grad()
        model(torch.full((2,), 2.0 * rank + 1, device="sim"), skip).sum().backward()
        optimizer.step()
    grad = next(model.inner.parameters()).grad
    grad = grad if grad is None else grad.tolist()
    print(f"use_orig_params={original}: the unit that was left out has the gradient {grad}")
dist.barrier()
dist.destroy_process_group()
