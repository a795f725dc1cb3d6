"""An inner unit is summoned before the root has run.

Shows on 2 ranks: forward failed: Non-root FSDP instance's `_is_root`
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()

inner = FSDP(nn.Linear(4, 4), device_id=torch.device("cpu"))
root = FSDP(nn.Sequential(nn.Linear(4, 4), inner), device_id=torch.device("cpu"))
with FSDP.summon_full_params(inner):
    pass
try:
    root(torch.ones(4))
except AssertionError as error:
    print(f"forward failed: {error}")
dist.destroy_process_group()
