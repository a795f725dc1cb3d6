"""Two backward passes over a unit of one element, each with a mean gradient of 2.

Shows on 2 ranks: gradient [3.0], not 4
"""

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()

model = FSDP(nn.Linear(1, 1, bias=False), device_id=torch.device("cpu"))
for _ in range(2):
    model(torch.full((1,), 2.0 * rank + 1)).sum().backward()
print(f"gradient {next(model.parameters()).grad.tolist()}, not 4")
dist.barrier()
dist.destroy_process_group()
