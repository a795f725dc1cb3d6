"""An inner unit is called from outside the root, while the shards are in the modules.

Shows on 2 ranks: KeyError: DTensor
"""

from _setup import finish, ones, printing_errors, shard
from torch import nn

plain = nn.Sequential(nn.Linear(4, 4))
model = shard(plain, [nn.Linear])
model(ones(4)).sum().backward()
with printing_errors():
    plain[0](ones(4))
finish()
