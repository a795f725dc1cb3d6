"""A state dict on the CPU of rank 0 alone is asked of a model that is not sharded.

It needs a device. Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: the last rank got {'weight': 'sim', 'bias': 'sim'}
Shows on 1 rank: the last rank got {'weight': 'sim', 'bias': 'sim'}
"""

import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.fsdp import FullStateDictConfig, ShardingStrategy, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")

model = FSDP(nn.Linear(2, 2).to("sim"), sharding_strategy=ShardingStrategy.NO_SHARD)
config = FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):
    devices = {name: value.device.type for name, value in model.state_dict().items()}
ranks = [None] * size
dist.all_gather_object(ranks, devices)
print(f"the last rank got {ranks[-1]}")
dist.destroy_process_group()
