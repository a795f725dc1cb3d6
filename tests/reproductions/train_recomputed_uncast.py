"""A bf16 unit gets an fp32 input under a checkpoint. It should see bf16 both times.

Shows on 2 ranks with torch <2.13: the unit sees torch.float32
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        print(f"the unit sees {x.dtype}")
        return self.w * x


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


unit = fully_shard(Gain(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
loss = fully_shard(Recomputed(unit))(torch.ones(4, device="sim", requires_grad=True)).sum()
attempt("backward", loss.backward)
dist.destroy_process_group()
