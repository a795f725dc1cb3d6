"""A root whose forward takes no argument should return its weights' sum.

Shows on 1 rank with torch <2.13: FSDP2: tuple index out of range
"""

import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import fully_shard

join("sim")


class Constant(nn.Linear):
    def forward(self):
        return self.weight.sum()


attempt("FSDP2", fully_shard(Constant(2, 2)))
dist.destroy_process_group()
