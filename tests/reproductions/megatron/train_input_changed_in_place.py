"""A unit starts with an in-place activation.

Shows on 2 ranks: is a view and is being modified inplace
"""

from _setup import finish, ones, printing_errors, shard
from torch import nn


class Block(nn.Sequential):
    pass


model = shard(
    nn.Sequential(nn.Linear(4, 4), Block(nn.SiLU(inplace=True), nn.Linear(4, 4))), [Block]
)
with printing_errors():
    model(ones(4)).sum().backward()
finish()
