"""With one shard in each replica, each backward divides the earlier gradients again.

Shows on 2 ranks: 1 + 1 = 1.5
"""

from _ranks import size
from _setup import finish, first, ones, shard
from torch import nn

plain = nn.Linear(4, 4, bias=False)
model = shard(plain, [nn.Linear], replicas=size, sync_model_each_microbatch=False)
with model.no_sync():
    model(ones(4)).sum().backward()
with model.sync():
    model(ones(4)).sum().backward()
print(f"1 + 1 = {first(plain.weight.grad)}")
finish()
