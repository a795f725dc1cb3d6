"""A unit that returns its tensors in a dict is not gathered for its backward.

Shows on 2 ranks: storage of size 0
"""

from _setup import finish, ones, printing_errors, shard
from torch import nn


class Unit(nn.Linear):
    def forward(self, x):
        return {"y": super().forward(x)}


model = shard(nn.Sequential(Unit(4, 4)), [Unit])
with printing_errors():
    model(ones(4))["y"].sum().backward()
finish()
