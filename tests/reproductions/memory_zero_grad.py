"""With `use_orig_params`, the optimizer's `zero_grad` frees no gradient.

Shows on 2 ranks: use_orig_params=False: 32768 bytes freed
Shows on 2 ranks: use_orig_params=True: 0 bytes freed
"""

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")  # The CPU keeps no count of its bytes.

for original in (False, True):
    model = FSDP(nn.Linear(128, 128, bias=False), device_id=rank, use_orig_params=original)
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(128, device="sim")).sum().backward()
    before = torch.accelerator.memory_allocated()
    optimizer.zero_grad()
    print(
        f"use_orig_params={original}: {before - torch.accelerator.memory_allocated()} bytes freed"
    )
dist.barrier()
dist.destroy_process_group()
