"""With sharded gradients, a backward under `no_sync` still reduces.

Shows on 2 ranks: under no_sync, rank 0 holds the mean 1.5
"""

from _ranks import rank
from _setup import finish, ones, shard
from torch import nn

model = shard(nn.Linear(4, 4, bias=False), [nn.Linear], sync_model_each_microbatch=False)
with model.no_sync():
    model((rank + 1) * ones(4)).sum().backward()
held = model.param_and_grad_buffer.parameter_groups[0].main_grad_buffer.data
print(f"under no_sync, rank 0 holds the mean {held[0].item()}")
finish()
