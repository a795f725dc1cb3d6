"""A module with a frozen integer parameter, and a list with a forward, should each be a unit.

Shows on 1 rank with torch <2.13: integers: only Tensors of floating point dtype can require
Shows on 1 rank with torch <2.13: list: fully_shard does not support containers
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import fully_shard

join("sim")


class Listed(nn.ModuleList):
    def forward(self, x):
        return self[0](x)


counting = nn.Linear(2, 2)
counting.counts = nn.Parameter(torch.arange(2), requires_grad=False)
attempt("integers", lambda: fully_shard(counting))
attempt("list", lambda: fully_shard(Listed([nn.Linear(2, 2)])))
dist.destroy_process_group()
