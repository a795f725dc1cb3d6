"""FSDP1's sharded state dict, saved in the background.

Shows on 2 ranks: async_save: torch function
"""

import torch
import torch.distributed as dist
from _ranks import STORE, attempt, join, rank
from torch import nn
from torch.distributed.checkpoint import async_save
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

join("sim")
state = get_model_state_dict(
    FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("sim", rank))
)
host = dist.new_group(backend="gloo")
dist.barrier()
folder = f"{STORE}-checkpoint"
attempt("async_save", lambda: async_save(state, checkpoint_id=folder, process_group=host).result())
dist.destroy_process_group()
