"""A bf16 parameter asks for fp32 gradients. Those of 256, 1 and -256 should add up to 1.

Shows on 2 ranks: plain: 1.0
Shows on 2 ranks: FSDP1: 0.0
Shows on 2 ranks with torch <2.16: FSDP2: 0.0
Shows on 2 ranks: original parameters: attempting to assign a gradient with dtype
"""

from functools import partial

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
        self.w = nn.Parameter(torch.ones(4, device="sim", dtype=torch.bfloat16))
        self.w.grad_dtype = torch.float32

    def forward(self, x):
        return self.w * x


def accumulate(shard):
    model = shard(Gain())
    for grad in (256, 1, -256):
        model(grad).sum().backward()
    return next(model.parameters()).grad.max().item()


attempt("plain", partial(accumulate, lambda model: model))
attempt("FSDP1", partial(accumulate, FSDP))
attempt("FSDP2", partial(accumulate, fully_shard))
attempt("original parameters", partial(accumulate, partial(FSDP, use_orig_params=True)))
dist.destroy_process_group()
