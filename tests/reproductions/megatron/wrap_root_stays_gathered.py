"""Parameters outside the units are never freed.

Shows on 2 ranks: after backward, freed outside: False, freed in the unit: True
"""

from _setup import finish, ones, shard
from torch import nn


class Unit(nn.Linear):
    pass


plain = nn.Sequential(nn.Linear(4, 4), Unit(4, 4))
whole = [layer.weight for layer in plain]
shard(plain, [Unit])(ones(4)).sum().backward()
outside, inside = (weight.untyped_storage().nbytes() == 0 for weight in whole)
print(f"after backward, freed outside: {outside}, freed in the unit: {inside}")
finish()
