"""One of two trained units is frozen, saved and loaded. Both should have their moments.

Shows on 2 ranks: FSDP1: 1 of 2
Shows on 2 ranks: FSDP2: 1 of 2
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import (
    fully_shard,
)

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x


for name, shard in {"FSDP1": FSDP, "FSDP2": fully_shard}.items():
    model = shard(nn.Sequential(shard(Gain()), shard(Gain())))
    old, new = (torch.optim.Adam(model.parameters()) for _ in range(2))
    model(torch.ones(4, device="sim")).sum().backward()
    old.step()
    old.zero_grad()
    model[1].requires_grad_(False)
    helpers.set_optimizer_state_dict(model, new, helpers.get_optimizer_state_dict(model, old))
    print(f"{name}: {len(new.state)} of {len(old.state)}")
dist.destroy_process_group()
