"""The input's gradient is taken alone, and then a backward runs over the same graph.

Shows on 2 ranks: backward failed: expected to be in states
"""

import torch
from _setup import nested, ones, reporting

x = ones()
loss = nested()(x).sum()
with reporting("backward"):
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()
