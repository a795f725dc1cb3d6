"""Two backward passes under CPU offload, each with a mean gradient of 2.

Shows on 2 ranks: gradient [2.0], not 4
"""

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import CPUOffload
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")  # FSDP offloads only from an accelerator.

model = FSDP(nn.Linear(2, 1, bias=False), device_id=rank, cpu_offload=CPUOffload(True))
for _ in range(2):
    model(torch.full((2,), 2.0 * rank + 1, device="sim")).sum().backward()
print(f"gradient {next(model.parameters()).grad.tolist()}, not 4")
dist.barrier()
dist.destroy_process_group()
