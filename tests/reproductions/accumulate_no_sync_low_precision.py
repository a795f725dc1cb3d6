"""Gradients of 2048 and 2 under `no_sync`, and then 2, in bfloat16 with fp32 reduction.

Shows on 2 ranks: gradient 2048.0, not 2052
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision

join()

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
