"""A module outside the units prefetches the first unit again, although that has run.

Shows on 2 ranks: after forward, the first unit is freed: False
"""

from _setup import finish, ones, shard
from torch import nn


class Unit(nn.Linear):
    pass


plain = nn.Sequential(nn.Linear(4, 4), Unit(4, 4), nn.Linear(4, 4))
whole = plain[1].weight
shard(plain, [Unit])(ones(4))
print(f"after forward, the first unit is freed: {whole.untyped_storage().nbytes() == 0}")
finish()
