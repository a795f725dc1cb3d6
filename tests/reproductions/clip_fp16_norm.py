"""Each of four fp16 gradients is 256. Their norm should be 512.

Shows on 2 ranks: plain: 512.0
Shows on 2 ranks with torch <2.16: sharded: inf
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import fully_shard

join("sim")

for name, shard in {"plain": lambda model: model, "sharded": fully_shard}.items():
    model = shard(nn.Linear(1, 4, bias=False, device="sim", dtype=torch.half))
    model(torch.full((1,), 256, device="sim", dtype=torch.half)).sum().backward()
    print(f"{name}: {nn.utils.clip_grad_norm_(model.parameters(), 1).item()}")
dist.destroy_process_group()
