"""`fully_shard_optimizer` takes the first key of the first group for "params".

Shows on 2 ranks: TypeError: 'float' object is not subscriptable
"""

import torch
from _setup import finish, megatron, printing_errors, shard
from torch import nn

model = shard(nn.Linear(4, 4), [nn.Linear])
optimizer = torch.optim.SGD([{"lr": 0.1, "params": model.parameters()}])
with printing_errors():
    megatron.fully_shard_optimizer(optimizer)
finish()
