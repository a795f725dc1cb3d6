"""The optimizer is built after a forward without gradients. One step should give 0.5.

Shows on 2 ranks: output 1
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
