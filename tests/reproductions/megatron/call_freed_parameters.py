"""A unit's parameter is freed after its forward, also if it is returned or read from outside.

Shows on 2 ranks: the returned bias has 4 elements in 0 bytes
Shows on 2 ranks: the parent reads a weight of 16 elements in 0 bytes
"""

from _setup import finish, ones, shard
from torch import nn


def describe(tensor):
    return f"{tensor.numel()} elements in {tensor.untyped_storage().nbytes()} bytes"


class Unit(nn.Linear):
    def forward(self, x):
        return super().forward(x), self.bias


class Parent(nn.Sequential):
    def forward(self, x):
        y, bias = self[0](x)
        print(f"the returned bias has {describe(bias)}")
        print(f"the parent reads a weight of {describe(self[0].weight)}")
        return y


shard(Parent(Unit(4, 4)), [Unit])(ones(4))
finish()
