"""Unsharded, offloaded weights of 1 are doubled before the first step. The gradient should be 2.

Shows on 2 ranks: gradient 1.0
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import CPUOffload, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x


model = FSDP(
    Gain(),
    sharding_strategy=ShardingStrategy.NO_SHARD,
    cpu_offload=CPUOffload(True),
    use_orig_params=True,
)
model.state_dict()
with torch.no_grad():
    next(model.parameters()).mul_(2)
x = torch.ones(4, device="sim", requires_grad=True)
model(x).sum().backward()
print(f"gradient {x.grad[0].item()}")
dist.destroy_process_group()
