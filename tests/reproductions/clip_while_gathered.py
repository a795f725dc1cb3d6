"""A forward without gradients runs between backward and clipping. The gradient's norm is 2.

Shows on 2 ranks: clipping finds a norm of 0, and leaves one of 2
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

model = fully_shard(nn.Linear(2, 2, bias=False), mesh=init_device_mesh("cpu", (size,)))
shard = model.weight
model(torch.ones(2)).sum().backward()
with torch.no_grad():
    model(torch.ones(2))
found = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
print(f"clipping finds a norm of {found:g}, and leaves one of {shard.grad.full_tensor().norm():g}")
dist.barrier()
dist.destroy_process_group()
