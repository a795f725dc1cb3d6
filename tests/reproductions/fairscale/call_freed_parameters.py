"""A parent looks at the weight of an inner unit, and at a parameter that the unit returns.

Shows on 2 ranks: before the call, a weight of 16 elements has 0 bytes
Shows on 2 ranks: after the call, a weight of 16 elements has 0 bytes
Shows on 2 ranks: a returned bias of 4 elements has 0 bytes
"""

from _setup import fsdp, ones
from torch import nn


def show(what, tensor):
    print(f"{what} of {tensor.numel()} elements has {tensor.untyped_storage().size()} bytes")


class WithBias(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T, self.bias


class Parent(nn.Sequential):
    def forward(self, x):
        show("before the call, a weight", self[0].weight)
        _, bias = self[0](x)
        show("after the call, a weight", self[0].weight)
        show("a returned bias", bias)


fsdp(Parent(fsdp(WithBias(4, 4))))(ones())
