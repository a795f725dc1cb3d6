"""A forward without gradients between a backward and its step.

Shows on 2 ranks: the step changed the shard: True, and the output: False
"""

import torch
from _setup import fsdp, ones
from torch import nn

model = fsdp(nn.Linear(4, 4))
(shard,) = model.parameters()
model(ones()).sum().backward()
with torch.no_grad():
    old_shard, old_output = shard.clone(), model(ones())
    torch.optim.SGD([shard], lr=1.0).step()
    moved, shown = not shard.equal(old_shard), not model(ones()).equal(old_output)
print(f"the step changed the shard: {moved}, and the output: {shown}")
