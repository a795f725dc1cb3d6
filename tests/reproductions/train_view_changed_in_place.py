"""An inner unit returns a view, and its parent adds to it in place.

Shows on 2 ranks: FSDP1: backward needs a freed weight
Shows on 1 rank: FSDP1: expected to be in states
Shows on 2 ranks: FSDP2: backward needs a freed weight
"""

import torch
import torch.distributed as dist
from _ranks import join, rank, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard

join()
mesh = init_device_mesh("cpu", (size,))
libraries = {
    "FSDP1": lambda module: FSDP(module, device_id=torch.device("cpu")),
    "FSDP2": lambda module: fully_shard(module, mesh=mesh),
}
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
        return product(self.w, x).view(-1)


class Parent(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x).add_(1) * 2


for name, shard in libraries.items():
    model = shard(Parent(shard(Scale())))
    try:
        model(x).sum().backward()
    except (RuntimeError, ValueError) as error:
        print(f"{name}: {error}")
dist.destroy_process_group()
