"""The input's gradient is taken alone, and then a backward runs over the same graph.

Shows on 2 ranks: must match the size of tensor b (0)
"""

import torch
from _setup import Gain, engine_for, ones

engine = engine_for(Gain())
x = ones(requires_grad=True)
loss = engine(x).sum()
torch.autograd.grad(loss, x, retain_graph=True)
try:
    engine.backward(loss)
except RuntimeError as error:
    print(error)
