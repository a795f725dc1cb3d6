"""Two units share a weight. After one step it should be 0 in both, and the output 0.

Shows on 2 ranks: FSDP1: output 0.25
Shows on 2 ranks: use_orig_params: the second layer computes with shape (8,)
Shows on 1 rank: use_orig_params: gradient 1
Shows on 2 ranks with torch <2.13: FSDP2: output 0.25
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
    first, second = Scale(), Scale()
    second.w = first.w
    model = shard(nn.Sequential(shard(first), shard(second)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    try:
        model(x).sum().backward()
    except ValueError as error:
        print(f"{name} refused: {error}")
        continue
    optimizer.step()
    print(f"{name}: output {model(torch.ones(2))[0]:g}")

# Each of the two uses has a gradient of 1, so the weight's should be 2.
arguments = {"use_orig_params": True, "device_id": torch.device("cpu")}
first, second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
second.weight = nn.init.eye_(first.weight)
layers = nn.Sequential(FSDP(first, **arguments), FSDP(second, **arguments), nn.PReLU())
model = FSDP(layers, **arguments)
try:
    model(torch.ones(1, 4)).sum().backward()
    print(f"use_orig_params: gradient {next(model.parameters()).grad.max():g}")
except RuntimeError:
    print(f"use_orig_params: the second layer computes with shape {tuple(second.weight.shape)}")
dist.destroy_process_group()
