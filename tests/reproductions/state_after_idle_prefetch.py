"""In bf16, the state dict is read after a forward that prefetched a unit and left it out.

Shows on 2 ranks: use_orig_params=False: Expects 4 numel but got 2
Shows on 2 ranks: use_orig_params=True: Expects 4 numel but got 2
Shows on 1 rank: use_orig_params=False: torch.bfloat16
Shows on 1 rank: use_orig_params=True: torch.bfloat16
"""

from functools import partial

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import (
    MixedPrecision,
)

join()


class Outer(nn.Module):
    def __init__(self, shard):
        super().__init__()
        self.inner = shard(nn.Linear(2, 1, bias=False))
        self.gate = nn.Parameter(torch.ones(2))

    def forward(self, x, skip=False):
        return self.gate * x if skip else self.gate.sum() + self.inner(x)


for original in (False, True):
    shard = partial(
        FSDP,
        device_id=torch.device("cpu"),
        mixed_precision=MixedPrecision(torch.bfloat16),
        forward_prefetch=True,
        use_orig_params=original,
    )
    model = shard(Outer(shard))
    model(torch.ones(2)).sum().backward()
    model(torch.ones(2), skip=True)
    try:
        print(f"use_orig_params={original}: {model.state_dict()['inner.weight'].dtype}")
    except AssertionError as error:
        print(f"use_orig_params={original}: {error}")
dist.barrier()
dist.destroy_process_group()
