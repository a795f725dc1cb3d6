"""A gradient passes through four frozen units.

Shows on 2 ranks: 4 of 4 frozen units are gathered when the gradient has left them
"""

from _setup import fsdp, ones
from torch import nn

layers = [nn.Linear(4, 4).requires_grad_(False) for _ in range(4)]
model = fsdp(nn.Sequential(nn.Linear(4, 4), *map(fsdp, layers)))


def count(_):
    gathered = sum(layer.weight.untyped_storage().size() > 0 for layer in layers)
    print(f"{gathered} of 4 frozen units are gathered when the gradient has left them")


x = ones()
x.register_hook(count)
model(x).sum().backward()
