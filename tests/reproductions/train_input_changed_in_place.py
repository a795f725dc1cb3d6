"""A unit of FSDP2 starts with an in-place activation.

Shows on 2 ranks: is a view and is being modified inplace
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

join()

model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.SiLU(inplace=True), nn.Linear(4, 4)))
mesh = init_device_mesh("cpu", (size,))
for unit in (model[1], model):
    fully_shard(unit, mesh=mesh)
try:
    model(torch.ones(4)).sum().backward()
except RuntimeError as error:
    print(error)
dist.destroy_process_group()
