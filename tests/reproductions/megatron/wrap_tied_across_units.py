"""A weight that is tied between a unit and a module outside is accepted, and freed too early.

Shows on 2 ranks: the model was accepted
Shows on 2 ranks: storage of size 0
"""

from _setup import finish, ones, printing_errors, shard
from torch import nn


class Unit(nn.Linear):
    pass


plain = nn.Sequential(nn.Linear(4, 4), Unit(4, 4))
plain[1].weight = plain[0].weight
model = shard(plain, [Unit])
print("the model was accepted")
with printing_errors():
    model(ones(4)).sum().backward()
finish()
