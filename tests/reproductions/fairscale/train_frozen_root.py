"""The state dict after a backward, where the root's own parameters are frozen.

Shows on 2 ranks: the root's shard has 10 elements before backward and 20 after it
Shows on 2 ranks: state_dict failed: 0 vs. 1
"""

from _setup import fsdp, ones, reporting
from torch import nn

model = fsdp(nn.Sequential(nn.Linear(4, 4).requires_grad_(False), fsdp(nn.Linear(4, 4))))
(shard,) = model.params
before = len(shard)
model(ones()).sum().backward()
print(f"the root's shard has {before} elements before backward and {len(shard)} after it")
with reporting("state_dict"):
    model.state_dict()
