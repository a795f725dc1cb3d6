"""Parameters of integers, in float64 and without dimensions.

Shows on 2 ranks: only Tensors of floating point dtype can require gradients
Shows on 2 ranks: KeyError: torch.float64
Shows on 2 ranks: a scalar's shape in each rank's state: [(0,), (2,)]
"""

import torch
import torch.distributed as dist
from _setup import finish, printing_errors, shard
from torch import nn


def holding(value):
    plain = nn.Linear(4, 4)
    plain.extra = nn.Parameter(value, requires_grad=value.is_floating_point())
    return shard(plain, [nn.Linear])


with printing_errors():
    holding(torch.arange(4))
with printing_errors():
    shard(nn.Linear(4, 4).double(), [nn.Linear])

shapes = [None, None]
dist.all_gather_object(shapes, tuple(holding(torch.tensor(1.0)).state_dict()["module.extra"].shape))
print(f"a scalar's shape in each rank's state: {sorted(shapes)}")
finish()
