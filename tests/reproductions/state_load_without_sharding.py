"""A weight of 5 is loaded before the first forward, with CPU offload and without sharding.

It needs a device. Arguments: rank, world size, and a path for the rendezvous file.

Shows on 1 rank: use_orig_params=False: after a forward the weight is 5
Shows on 1 rank: use_orig_params=True: after a forward the weight is 1
"""

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import CPUOffload, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")

for use_orig_params in (False, True):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    model = FSDP(
        layer,
        sharding_strategy=ShardingStrategy.NO_SHARD,
        cpu_offload=CPUOffload(offload_params=True),
        device_id=torch.device("sim", rank),
        use_orig_params=use_orig_params,
    )
    model.load_state_dict({"weight": torch.full((1, 1), 5.0)})
    model(torch.ones(1, device="sim"))
    print(
        f"{use_orig_params=}: after a forward the weight is {model.state_dict()['weight'].item():g}"
    )
dist.destroy_process_group()
