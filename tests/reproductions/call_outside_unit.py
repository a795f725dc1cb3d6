"""A parent sums the four ones of a unit that it never calls, and a unit is called before its root.

Shows on 2 ranks: original parameters: 2.0
Shows on 2 ranks: flat parameters: Output 0 of View
Shows on 2 ranks: unit first: Non-root FSDP instance's `_is_root` should not have been set
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x


class Parent(nn.Sequential):
    def forward(self):
        return self[0].w.sum().item()


attempt(
    "original parameters", FSDP(Parent(FSDP(Gain(), use_orig_params=True)), use_orig_params=True)
)
attempt("flat parameters", FSDP(Parent(FSDP(Gain()))))
root = FSDP(nn.Sequential(FSDP(Gain())))
attempt("unit first", lambda: root(root[0](torch.ones(4, device="sim"))))
dist.destroy_process_group()
