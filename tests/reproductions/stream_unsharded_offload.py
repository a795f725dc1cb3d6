"""Units that are not sharded are offloaded. There should be no race.

Shows on 2 ranks: NO_SHARD, use_orig_params=False: False
Shows on 2 ranks: HYBRID_SHARD, use_orig_params=False: False
Shows on 2 ranks with torch <2.16: NO_SHARD, use_orig_params=True: True
Shows on 2 ranks with torch <2.16: HYBRID_SHARD, use_orig_params=True: True
"""

from functools import partial
from itertools import product

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_conformance import simulator

join("sim")

x = torch.ones(3, 4, device="sim")
one_shard = init_device_mesh("sim", (2, 1), mesh_dim_names=("replicate", "shard"))
meshes = {ShardingStrategy.NO_SHARD: None, ShardingStrategy.HYBRID_SHARD: one_shard}
for (strategy, mesh), original in product(meshes.items(), (False, True)):
    unit = partial(
        FSDP,
        sharding_strategy=strategy,
        device_mesh=mesh,
        cpu_offload=CPUOffload(True),
        use_orig_params=original,
        backward_prefetch=None,
    )
    first, *others = (nn.Linear(4, 4, device="sim") for _ in range(4))
    model = unit(nn.Sequential(first, *map(unit, others), nn.Tanh()))
    with simulator.check_races() as check:
        for _ in range(2):
            model(x).sum().backward()
    print(f"{strategy.name}, use_orig_params={original}: {bool(check.races)}")
dist.destroy_process_group()
