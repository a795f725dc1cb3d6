"""A frozen root runs a forward without gradients, and is thawed. It should stay trainable.

Shows on 2 ranks: after one backward, requires_grad is False
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

join()

model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (size,)))
model.requires_grad_(False)
with torch.no_grad():
    model(torch.ones(4))
model.requires_grad_(True)
model(torch.ones(4, requires_grad=True)).sum().backward()
print(f"after one backward, requires_grad is {model.weight.requires_grad}")
dist.destroy_process_group()
