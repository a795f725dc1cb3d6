"""A model on the CPU is summoned to the CPU. Its weight should have memory behind it.

Shows on 2 ranks with torch <2.16: it has 0 bytes
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()

model = FSDP(nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=True)
with FSDP.summon_full_params(model, offload_to_cpu=True, writeback=False):
    print(f"it has {model.weight.untyped_storage().nbytes()} bytes")
dist.destroy_process_group()
