"""An inner unit is summoned before the root has run.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: forward failed: Non-root FSDP instance's `_is_root`
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)

inner = FSDP(nn.Linear(4, 4), device_id=torch.device("cpu"))
root = FSDP(nn.Sequential(nn.Linear(4, 4), inner), device_id=torch.device("cpu"))
with FSDP.summon_full_params(inner):
    pass
try:
    root(torch.ones(4))
except AssertionError as error:
    print(f"forward failed: {error}")
dist.destroy_process_group()
