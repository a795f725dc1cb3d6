"""The input's gradient is taken alone, and then a backward runs over the same graph.

Shows on 2 ranks: KeyError: DTensor
"""

import torch
from _setup import finish, ones, printing_errors, shard
from torch import nn

model = shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), [nn.Linear])
x = ones(4)
loss = model(x).sum()
torch.autograd.grad(loss, x, retain_graph=True)
with printing_errors():
    loss.backward()
finish()
