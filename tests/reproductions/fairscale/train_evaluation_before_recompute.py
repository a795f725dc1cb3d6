"""A forward without gradients, before the backward of a unit with a checkpoint inside.

Shows on 2 ranks: the weight's grad_fn is None
Shows on 2 ranks: A different number of tensors was saved
"""

import torch
from _setup import fsdp, ones, reporting
from torch import nn
from torch.utils.checkpoint import checkpoint


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return checkpoint(lambda x: (x * self.weight).tanh(), x, use_reentrant=False)


plain = Gain()
model = fsdp(plain)
loss = model(ones()).sum()
with torch.no_grad():
    model(ones())
print(f"the weight's grad_fn is {plain.weight.grad_fn}")
with reporting("backward"):
    loss.backward()
