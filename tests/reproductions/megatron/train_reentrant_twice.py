"""A layer runs twice, each time under a reentrant checkpoint. Each call gives it the gradient 1.

Shows on 2 ranks: outside the units, 1 + 1 = 1.0
Shows on 2 ranks: as a unit, the sum is right: False
"""

from _setup import finish, first, ones, shard
from torch import nn
from torch.utils.checkpoint import checkpoint


class Unit(nn.Linear):
    pass


class Twice(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        calls = [checkpoint(self[1], ones(4) + 0 * x, use_reentrant=True) for _ in range(2)]
        return self[2](x) + sum(calls)


def gradient(layer):
    shard(Twice(nn.Linear(4, 4), layer, Unit(4, 4)), [Unit])(ones(4)).sum().backward()
    return first(layer.weight.grad)


print(f"outside the units, 1 + 1 = {gradient(nn.Linear(4, 4))}")
print(f"as a unit, the sum is right: {gradient(Unit(4, 4)) == 2}")
finish()
