"""Ranks that read different parameters are given pieces of both.

Shows on 2 ranks: a parameter of ones reads as [1.0, 2.0]
"""

import torch
from _ranks import rank
from _setup import shard
from torch import nn

model = nn.Module()
model.a, model.b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.full((2,), 2.0))
shard(model)
print(f"a parameter of ones reads as {(model.b if rank else model.a).tolist()}")
