"""Rank 0 uses `a` and rank 1 uses `b`. The gradients should be 0.5 and 1.5.

Shows on 2 ranks: gradients [[2.0], None]
"""

import torch
import torch.distributed as dist
from _ranks import join, rank, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

join()
mesh = init_device_mesh("cpu", (size,))
x = torch.full((2,), 1.0 + 2 * rank)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.ones(2))
        self.b = nn.Parameter(torch.ones(2))

    def forward(self, x, names):
        return sum(getattr(self, name) * x for name in names)


model = fully_shard(Pair(), mesh=mesh)
model(x, "ab"[rank % 2]).sum().backward()
grads = [weight.grad for weight in model.parameters()]
print(f"gradients {[None if each is None else each.to_local().tolist() for each in grads]}")
dist.destroy_process_group()
