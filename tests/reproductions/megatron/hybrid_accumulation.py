"""Each backward sums the earlier gradients over the replicas again.

Shows on 4 ranks: 1 + 1 = 3.0
"""

from _setup import finish, first, ones, shard
from torch import nn

model = shard(nn.Linear(4, 4, bias=False), [nn.Linear], replicas=2)
for _ in range(2):
    model(ones(4)).sum().backward()
print(f"1 + 1 = {first(model.module.weight.grad)}")
finish()
