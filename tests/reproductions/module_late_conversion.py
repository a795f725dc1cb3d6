"""A model is given another dtype after a backward. It should run, or the conversion be refused.

Shows on 2 ranks: FSDP1: the tensors of a collective must have the same type
Shows on 2 ranks: FSDP2: Expected out tensor to have dtype
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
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


x = torch.ones(4, device="sim")
for name, shard in {"FSDP1": FSDP, "FSDP2": fully_shard}.items():
    model = shard(Gain())
    model(x).sum().backward()
    model.zero_grad()
    model.bfloat16()
    attempt(name, lambda model=model: model(x.bfloat16()))
dist.destroy_process_group()
