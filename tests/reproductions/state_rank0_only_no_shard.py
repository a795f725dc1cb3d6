"""A state dict for rank 0 alone is asked of a model that is not sharded.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: the last rank got ['weight', 'bias']
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullStateDictConfig, ShardingStrategy, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)

model = FSDP(
    nn.Linear(2, 2), sharding_strategy=ShardingStrategy.NO_SHARD, device_id=torch.device("cpu")
)
config = FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):
    keys = list(model.state_dict())
ranks = [None] * size
dist.all_gather_object(ranks, keys)
print(f"the last rank got {ranks[-1]}")
dist.destroy_process_group()
