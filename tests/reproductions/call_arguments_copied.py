"""A module writes to a dict that it is given. The caller should see the entry.

Shows on 1 rank with torch <2.16: FSDP1: {'calls': 0}
Shows on 1 rank with torch <2.16: FSDP2: {'calls': 0}
Shows on 1 rank: FSDP1 in bf16: {'calls': 0}
Shows on 1 rank: FSDP2 in bf16: {'calls': 0}
Shows on 1 rank with torch <2.13: an inner unit: {'calls': 0}
"""

from functools import partial

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, fully_shard

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x, notes):
        notes["calls"] += 1
        return self.w * x


class Root(nn.Sequential):
    def forward(self, x):
        self[0](x, notes := {"calls": 0})
        return notes


x = torch.ones(4, device="sim")
shards = {
    "FSDP1": FSDP,
    "FSDP2": fully_shard,
    "FSDP1 in bf16": partial(FSDP, mixed_precision=MixedPrecision(torch.bfloat16)),
    "FSDP2 in bf16": partial(fully_shard, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
}
for name, shard in shards.items():
    shard(Gain())(x, notes := {"calls": 0})
    print(f"{name}: {notes}")
notes = fully_shard(Root(fully_shard(Gain())))(x.requires_grad_())
print(f"an inner unit: {notes}")
dist.destroy_process_group()
