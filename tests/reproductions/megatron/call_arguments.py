"""A unit's arguments and results are taken apart and rebuilt.

Shows on 2 ranks: the caller's list after the call: []
Shows on 2 ranks: a Size comes back as: tuple
"""

from _setup import finish, ones, shard
from torch import nn


class Unit(nn.Linear):
    def forward(self, x, notes):
        notes.append("called")
        return super().forward(x), x.shape


model, notes = shard(Unit(4, 4), [Unit]), []
_, shape = model(ones(4), notes)
print(f"the caller's list after the call: {notes}")
print(f"a Size comes back as: {type(shape).__name__}")
finish()
