"""In bfloat16 with fp32 reduction: one parameter without sync, and then two.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks with torch <2.16: expects uniform gradient dtype
Shows on 2 ranks with torch >=2.16: gradients 4.0 and 2.0
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)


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
