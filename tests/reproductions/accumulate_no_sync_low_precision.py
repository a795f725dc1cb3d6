"""Gradients of 2048 and 2 under `no_sync`, and then 2, in bfloat16 with fp32 reduction.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: gradient 2048.0, not 2052
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)

model = FSDP(
    nn.Linear(2, 1, bias=False),
    device_id=torch.device("cpu"),
    mixed_precision=MixedPrecision(torch.bfloat16, torch.float32),
)
with model.no_sync():
    for value in (2048.0, 2.0):
        model(torch.full((2,), value)).sum().backward()
model(torch.full((2,), 2.0)).sum().backward()
print(f"gradient {next(model.parameters()).grad[0].item()}, not 2052")
dist.barrier()
dist.destroy_process_group()
