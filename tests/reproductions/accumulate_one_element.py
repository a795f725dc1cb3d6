"""Two backward passes over a unit of one element, each with a mean gradient of 2.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: gradient [3.0], not 4
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)

model = FSDP(nn.Linear(1, 1, bias=False), device_id=torch.device("cpu"))
for _ in range(2):
    model(torch.full((1,), 2.0 * rank + 1)).sum().backward()
print(f"gradient {next(model.parameters()).grad.tolist()}, not 4")
dist.barrier()
dist.destroy_process_group()
