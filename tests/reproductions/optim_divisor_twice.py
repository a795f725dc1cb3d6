"""Two replicas of one shard each have a gradient of 4. Divided by 2, their sum should be 4.

Shows on 2 ranks with torch <2.16: gradient 2.0
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x


mesh = init_device_mesh("sim", (2, 1), mesh_dim_names=("replicate", "shard"))
model = fully_shard(Gain(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16))
model.set_gradient_divide_factor(2)
model(torch.full((4,), 4.0, device="sim")).sum().backward()
print(f"gradient {model.w.grad.to_local()[0].item()}")
dist.destroy_process_group()
