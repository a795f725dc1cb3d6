"""In bfloat16 with fp32 reduction: one parameter without sync, and then two.

Shows on 2 ranks with torch <2.16: expects uniform gradient dtype
Shows on 2 ranks with torch >=2.16: gradients 4.0 and 2.0
"""

import torch
import torch.distributed as dist
from _ranks import join, rank, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

join()


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.ones(2))
        self.b = nn.Parameter(torch.ones(2))

    def forward(self, x, use):
        return sum((getattr(self, name) * x).sum() for name in use)


model = Two()
policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
fully_shard(model, mesh=init_device_mesh("cpu", (size,)), mp_policy=policy)
try:
    for sync, use in ((False, "a"), (True, "ab")):
        model.set_requires_gradient_sync(sync)
        model(torch.full((2,), 2.0 * rank + 1), use).backward()
    print(f"gradients {model.a.grad.to_local().item()} and {model.b.grad.to_local().item()}")
except AssertionError as error:
    print(error)
dist.barrier()
dist.destroy_process_group()
