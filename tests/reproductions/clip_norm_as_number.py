"""The gradient is 1, 2, 3, 4. Its infinity norm should be 4 on every rank.

Shows on 2 ranks with torch <2.16: norm 2.0
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import fully_shard

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x


model = fully_shard(Gain())
model(torch.arange(1.0, 5).to("sim")).sum().backward()
print(f"norm {nn.utils.clip_grad_norm_(model.parameters(), 1, torch.inf).item()}")
dist.destroy_process_group()
