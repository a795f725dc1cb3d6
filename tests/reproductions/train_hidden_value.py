"""The loss uses a value that an inner unit kept, instead of the output.

Shows on 2 ranks: FSDP1: backward needs a freed weight
Shows on 2 ranks: FSDP2: backward needs a freed weight
Shows on 2 ranks: FSDP1 root: expected to be in states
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
        self.hidden = product(self.w, x)
        return self.hidden + 1


for name, shard in libraries.items():
    for place in ("", " root"):
        module = Scale()
        model = shard(module) if place else shard(nn.Sequential(shard(module)))
        model(x)
        try:
            module.hidden.sum().backward()
        except (RuntimeError, ValueError) as error:
            print(f"{name}{place}: {error}")
dist.destroy_process_group()
