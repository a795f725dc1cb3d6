"""A forward without gradients runs between backward and step. The next output should be 0.5.

Shows on 2 ranks: FSDP1: output 1
Shows on 2 ranks: FSDP2: output 1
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


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.w * x


for name, shard in libraries.items():
    model = shard(Scale())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    model(x).sum().backward()
    with torch.no_grad():
        model(x)
    optimizer.step()
    print(f"{name}: output {model(torch.ones(2))[0]:g}")
dist.destroy_process_group()
