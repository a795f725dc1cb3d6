"""Backward's hooks fail once a state dict or an earlier backward has put the shards in place.

Shows on 2 ranks: after state_dict: KeyError: DTensor
Shows on 2 ranks: after another backward: KeyError: DTensor
"""

from _setup import finish, ones, printing_errors, shard
from torch import nn

model = shard(nn.Linear(4, 4), [nn.Linear])
loss = model(ones(4)).sum()
model.state_dict()
print("after state_dict", end=": ")
with printing_errors():
    loss.backward()

model = shard(nn.Linear(4, 4), [nn.Linear])
losses = [model(ones(4)).sum() for _ in range(2)]
losses[0].backward()
print("after another backward", end=": ")
with printing_errors():
    losses[1].backward()
finish()
