"""An instance of a unit class inside another is no unit.

Shows on 2 ranks: the inner unit is freed after its forward: False
"""

from _setup import finish, ones, shard
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        y = self.inner(x)
        freed = self.inner.weight.untyped_storage().nbytes() == 0
        print(f"the inner unit is freed after its forward: {freed}")
        return y


shard(nn.Sequential(Block()), [Block, nn.Linear])(ones(4))
finish()
