"""The autograd function on a unit's inputs has no derivative in forward mode.

Shows on 2 ranks: You must implement the jvp function
"""

from _setup import finish, ones, printing_errors, shard
from torch import nn
from torch.autograd import forward_ad

model = shard(nn.Sequential(nn.Linear(4, 4)), [nn.Linear])
with printing_errors(), forward_ad.dual_level():
    model(forward_ad.make_dual(ones(4), ones(4).detach()))
finish()
