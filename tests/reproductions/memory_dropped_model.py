"""A model runs, and is dropped. Nothing of it should stay on the device.

Shows on 2 ranks: flat parameters: True
Shows on 2 ranks: original parameters: True
"""

import gc

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")

for name, original in {"flat parameters": False, "original parameters": True}.items():
    before = torch.sim.memory_allocated()
    model = FSDP(nn.Linear(64, 64, device="sim"), use_orig_params=original)
    with torch.no_grad():
        model(torch.ones(64, device="sim"))
    del model
    gc.collect()
    print(f"{name}: {torch.sim.memory_allocated() - before >= 8192}")
dist.destroy_process_group()
