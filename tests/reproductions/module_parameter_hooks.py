"""A hook halves a parameter's gradient of 1. After sharding it should still do so.

Shows on 2 ranks: FSDP1: 1.0
Shows on 2 ranks: FSDP2: 1.0
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x


for name, shard in {"FSDP1": FSDP, "FSDP2": fully_shard}.items():
    model = Gain()
    model.w.register_hook(lambda grad: grad / 2)
    model = shard(model)
    model(torch.ones(4, device="sim")).sum().backward()
    print(f"{name}: {next(model.parameters()).grad.max().item()}")
dist.destroy_process_group()
