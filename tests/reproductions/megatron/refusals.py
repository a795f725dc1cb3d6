"""What the adapter refuses, asked of the library itself: a meta model without sharding.

Shows on 2 ranks: not supported or necessary for the 'no_shard'
"""

import torch
from _setup import finish, printing_errors, shard
from torch import nn

with torch.device("meta"):
    plain = nn.Sequential(nn.Linear(4, 4))
with printing_errors():
    shard(plain, [nn.Linear], init_model_with_meta_device=True, zero_dp_strategy="no_shard")
finish()
