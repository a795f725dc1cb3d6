"""A module is wrapped while it is on the CPU.

Shows on 2 ranks: shard on cpu, warnings about it: []
"""

import warnings

from _setup import FullyShardedDataParallel, device
from torch import nn

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    (shard,) = FullyShardedDataParallel(nn.Linear(4, 4), compute_device=device).parameters()
about = [str(each.message) for each in caught if "cpu" in str(each.message).lower()]
print(f"shard on {shard.device}, warnings about it: {about}")
