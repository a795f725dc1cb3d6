"""Under CPU offload a forward is dropped, and the next is used. The gradient should be 2.

Shows on 2 ranks: gradient [0.0]
"""

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import CPUOffload
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")  # FSDP offloads only from an accelerator.

model = FSDP(nn.Linear(2, 1, bias=False), device_id=rank, cpu_offload=CPUOffload(True))
x = torch.full((2,), 2.0 * rank + 1, device="sim")
model(x)
model(x).sum().backward()
print(f"gradient {next(model.parameters()).grad.tolist()}")
dist.barrier()
dist.destroy_process_group()
