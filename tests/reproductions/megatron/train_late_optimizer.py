"""After a forward without a backward, the model lists its whole parameters, not its shards.

Shows on 2 ranks: without sharding a step moves the weight: False
Shows on 2 ranks: illegal memory access
"""

import torch
from _setup import finish, first, ones, optimize, printing_errors, shard
from torch import nn


def evaluated(strategy):
    model = shard(nn.Linear(4, 4), [nn.Linear], zero_dp_strategy=strategy)
    with torch.no_grad():
        model(ones(4))
    return model


model = evaluated("no_shard")
optimizer = optimize(model, lr=0.5)
model(ones(4)).sum().backward()
before = first(model.module.weight)
optimizer.step()
print(f"without sharding a step moves the weight: {first(model.module.weight) != before}")

with printing_errors():
    optimize(evaluated("optim_grads_params"), lr=0.5)
finish()
