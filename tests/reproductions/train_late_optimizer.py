"""The optimizer is built after a forward without gradients. One step should give 0.5.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: output 1
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)
mesh = init_device_mesh("cpu", (size,))
x = torch.full((2,), 1.0 + 2 * rank)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.w * x


model = fully_shard(Scale(), mesh=mesh)
with torch.no_grad():
    model(x)
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
model(x).sum().backward()
optimizer.step()
print(f"output {model(torch.ones(2))[0]:g}")
dist.destroy_process_group()
