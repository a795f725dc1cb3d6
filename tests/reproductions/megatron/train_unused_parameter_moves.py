"""A unit that no rank calls gets a gradient of zeros, so weight decay moves it.

Shows on 2 ranks: the step moved the unused unit: True
"""

from _setup import finish, first, ones, optimize, shard
from torch import nn


class First(nn.Sequential):
    def forward(self, x):
        return self[0](x)


model = shard(First(nn.Linear(4, 4), nn.Linear(4, 4)), [nn.Linear])
optimizer = optimize(model, lr=0.5, weight_decay=0.5)
unused = model.module[1].weight
before = first(unused)
model(ones(4)).sum().backward()
optimizer.step()
print(f"the step moved the unused unit: {first(unused) != before}")
finish()
