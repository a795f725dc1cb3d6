"""One parameter without the all-reduce, and then another. Their gradients are 2 and 20.

Shows on 2 ranks with torch <2.16: gradients [None, 22.0]
Shows on 2 ranks with torch >=2.16: gradients [2.0, 20.0]
"""

import torch
import torch.distributed as dist
from _ranks import join, rank, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

join()


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.ones(2))
        self.b = nn.Parameter(torch.ones(2))

    def forward(self, x, use):
        return sum((getattr(self, name) * x).sum() for name in use)


model = Two()
fully_shard(model, mesh=init_device_mesh("cpu", (size, 1), mesh_dim_names=("replicate", "shard")))
for reduce, use, factor in ((False, "a", 1), (True, "b", 10)):
    model.set_requires_all_reduce(reduce)
    model(torch.full((2,), factor * (2.0 * rank + 1)), use).backward()
grads = [each.grad for each in model.parameters()]
print(f"gradients {[None if grad is None else grad.to_local()[0].item() for grad in grads]}")
dist.barrier()
dist.destroy_process_group()
