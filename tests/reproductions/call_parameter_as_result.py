"""A unit returns a view of its parameter. It should have the 16 bytes behind it.

Shows on 2 ranks: FSDP1: 0 bytes
Shows on 2 ranks: FSDP2: 0 bytes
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
        return self.w[:2]


for name, shard in {"FSDP1": FSDP, "FSDP2": fully_shard}.items():
    result = shard(nn.Sequential(shard(Gain())))(torch.ones(4, device="sim"))
    print(f"{name}: {result.untyped_storage().nbytes()} bytes")
dist.destroy_process_group()
