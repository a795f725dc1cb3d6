"""After a forward without gradients and a load, parameters outside the units are stale.

Shows on 2 ranks: the shard holds 0.5, and forward uses 1.0
"""

import torch
from _setup import finish, first, ones, shard
from torch import nn


class Unit(nn.Linear):
    pass


plain = nn.Sequential(nn.Linear(4, 4, bias=False), Unit(4, 4))
whole = nn.init.ones_(plain[0].weight)
model = shard(plain, [Unit])
saved = {name: value / 2 for name, value in model.state_dict().items()}
with torch.no_grad():
    model(ones(4))
model.state_dict()  # As for a checkpoint: this puts the shards into the model.
model.load_state_dict(saved)
loaded = plain[0].weight
model(ones(4))
print(f"the shard holds {first(loaded)}, and forward uses {whole[0, 0].item()}")
finish()
