"""A backward that goes around the outputs finds freed weights, or leaves no gradients.

Shows on 2 ranks: storage of size 0
Shows on 2 ranks: without sharding the optimizer has a gradient: False
"""

from _setup import finish, ones, printing_errors, shard
from torch import nn


class Keeps(nn.Linear):
    def forward(self, x):
        self.hidden = super().forward(x)
        return 2 * self.hidden


model = shard(Keeps(4, 4), [Keeps], zero_dp_strategy="no_shard")
weight = model.module.weight
model(ones(4))
model.module.hidden.sum().backward()
print(f"without sharding the optimizer has a gradient: {weight.grad is not None}")

model = shard(Keeps(4, 4), [Keeps])
model(ones(4))
with printing_errors():
    model.module.hidden.sum().backward()
finish()
