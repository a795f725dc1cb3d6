"""After a forward between backward and step, parameters outside the units are stale.

Shows on 2 ranks: the shard holds 0.5, and forward uses 1.0
"""

import torch
from _setup import finish, first, ones, optimize, shard
from torch import nn


class Unit(nn.Linear):
    pass


plain = nn.Sequential(nn.Linear(4, 4, bias=False), Unit(4, 4))
whole = nn.init.ones_(plain[0].weight)
nn.init.eye_(plain[1].weight)
model = shard(plain, [Unit])
optimizer = optimize(model, lr=0.5)
model(ones(4)).sum().backward()
stepped = plain[0].weight
with torch.no_grad():
    model(ones(4))
optimizer.step()
model(ones(4))
print(f"the shard holds {first(stepped)}, and forward uses {whole[0, 0].item()}")
finish()
