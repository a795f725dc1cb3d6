"""A unit that stays gathered is frozen after an evaluation. It should get no more gradients.

Shows on 2 ranks: pass 1 gives a gradient: False
Shows on 2 ranks: pass 2 gives a gradient: True
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    fully_shard,
)

join()

mesh = init_device_mesh("cpu", (size,))
model = fully_shard(nn.Linear(2, 2, bias=False), mesh=mesh, reshard_after_forward=False)
shard, x = model.weight, torch.ones(2, requires_grad=True)
with torch.no_grad():
    model(x)
model.requires_grad_(False)
for count in (1, 2):
    model(x).sum().backward()
    print(f"pass {count} gives a gradient: {shard.grad is not None}")
dist.barrier()
dist.destroy_process_group()
