"""A parameter without elements takes part in forward. Backward should work.

Shows on 2 ranks: backward: _chunk_cat expects non-empty tensor
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import fully_shard

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x + self.none.sum()


model = Gain()
model.none = nn.Parameter(torch.ones(0, 3, device="sim"))
attempt("backward", fully_shard(model)(torch.ones(4, device="sim")).sum().backward)
dist.destroy_process_group()
