"""A unit of FSDP2 starts with an in-place activation.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: is a view and is being modified inplace
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)

model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.SiLU(inplace=True), nn.Linear(4, 4)))
mesh = init_device_mesh("cpu", (size,))
for unit in (model[1], model):
    fully_shard(unit, mesh=mesh)
try:
    model(torch.ones(4)).sum().backward()
except RuntimeError as error:
    print(error)
dist.destroy_process_group()
