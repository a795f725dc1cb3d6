"""A model that has run is moved to the CPU. Its shard of 8192 bytes should leave the device.

Shows on 2 ranks: flat parameters: 8192 bytes stay
Shows on 2 ranks: original parameters: 8192 bytes stay
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")

for name, original in {"flat parameters": False, "original parameters": True}.items():
    before = torch.sim.memory_allocated()
    model = FSDP(nn.Linear(64, 64, bias=False, device="sim"), use_orig_params=original)
    model(torch.ones(64, device="sim")).sum().backward()
    model.zero_grad()
    model.cpu()
    print(f"{name}: {torch.sim.memory_allocated() - before} bytes stay")
dist.destroy_process_group()
