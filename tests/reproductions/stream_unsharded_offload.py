"""Units that are not sharded are offloaded, and prefetched. There should be no race.

Shows on 2 ranks: without prefetching: False
Shows on 2 ranks with torch <2.16: with prefetching: True
"""

from functools import partial

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import CPUOffload, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_conformance import simulator

join("sim")

x = torch.ones(3, 4, device="sim")
for name, prefetch in {"without prefetching": False, "with prefetching": True}.items():
    unit = partial(
        FSDP,
        sharding_strategy=ShardingStrategy.NO_SHARD,
        cpu_offload=CPUOffload(True),
        use_orig_params=True,
        forward_prefetch=prefetch,
        backward_prefetch=None,
    )
    model = unit(nn.Sequential(*(unit(nn.Linear(4, 4, device="sim")) for _ in range(4))))
    with simulator.check_races() as check:
        for _ in range(2):
            model(x).sum().backward()
    print(f"{name}: {bool(check.races)}")
dist.destroy_process_group()
