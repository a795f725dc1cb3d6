"""Optimizers that look at a whole matrix raise on its shards.

Shows on 2 ranks: Adafactor: aten.pow_.Scalar: in-place operations that require placement changes
Shows on 2 ranks: Muon: aten.add_.Tensor: in-place operations that require placement changes
"""

import torch
from _ranks import attempt
from _setup import ones, shard
from torch import nn

for optimizer in (torch.optim.Adafactor, torch.optim.Muon):
    model = shard(nn.Linear(5, 1, bias=False))
    model(ones(5)).sum().backward()
    attempt(optimizer.__name__, optimizer(model.parameters()).step)
