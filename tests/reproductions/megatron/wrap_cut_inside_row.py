"""A unit whose weights have rows of 7, 6 and 5 elements is cut inside a row.

Shows on 2 ranks: RuntimeError: shape '[-1, 5]' is invalid for input of size
"""

from _setup import finish, printing_errors, shard
from torch import nn

plain = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 6), nn.Linear(6, 5), nn.Linear(5, 3))
with printing_errors():
    shard(plain, [nn.Sequential])
finish()
