"""A frozen root runs a forward without gradients, and is thawed. It should stay trainable.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: after one backward, requires_grad is False
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)

model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (size,)))
model.requires_grad_(False)
with torch.no_grad():
    model(torch.ones(4))
model.requires_grad_(True)
model(torch.ones(4, requires_grad=True)).sum().backward()
print(f"after one backward, requires_grad is {model.weight.requires_grad}")
dist.destroy_process_group()
