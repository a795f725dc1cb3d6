"""A bfloat16 unit is frozen during its first forward, and thawed. The gradient should be 2.

Shows on 2 ranks with torch <2.16: backward failed: attempting to assign a gradient with dtype
"""

import torch
import torch.distributed as dist
from _ranks import join, rank, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

join()
mesh = init_device_mesh("cpu", (size,))
x = torch.full((2,), 1.0 + 2 * rank)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.w * x


model = fully_shard(Scale(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
model.requires_grad_(False)
model(x)
model.reshard()
model.requires_grad_(True)
try:
    model(x).sum().backward()
    print(f"gradient {model.w.grad.full_tensor()[0]:g}")
except RuntimeError as error:
    print(f"backward failed: {error}")
dist.destroy_process_group()
