"""A module writes to a dict that it is given. The caller should see the entry.

Shows on 1 rank: FSDP1: {'calls': 0}
Shows on 1 rank: FSDP2: {'calls': 0}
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

    def forward(self, x, notes):
        notes["calls"] += 1
        return self.w * x


for name, shard in {"FSDP1": FSDP, "FSDP2": fully_shard}.items():
    notes = {"calls": 0}
    shard(Gain())(torch.ones(4, device="sim"), notes)
    print(f"{name}: {notes}")
dist.destroy_process_group()
