"""With `use_orig_params`, the optimizer's `zero_grad` frees no gradient.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: use_orig_params=False: 32768 bytes freed
Shows on 2 ranks: use_orig_params=True: 0 bytes freed
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_conformance import simulator

rank, size = int(sys.argv[1]), int(sys.argv[2])
simulator.install(simulator.build(print), size)  # The CPU keeps no count of its bytes.
torch.accelerator.set_device_index(rank)
dist.init_process_group(simulator.BACKEND, f"file://{sys.argv[3]}", rank=rank, world_size=size)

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
