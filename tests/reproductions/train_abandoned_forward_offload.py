"""Under CPU offload a forward is dropped, and the next is used. The gradient should be 2.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: gradient [0.0]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffload
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_conformance import simulator

rank, size = int(sys.argv[1]), int(sys.argv[2])
simulator.install(simulator.build(print), size)  # FSDP offloads only from an accelerator.
torch.accelerator.set_device_index(rank)
dist.init_process_group(simulator.BACKEND, f"file://{sys.argv[3]}", rank=rank, world_size=size)

model = FSDP(nn.Linear(2, 1, bias=False), device_id=rank, cpu_offload=CPUOffload(True))
x = torch.full((2,), 2.0 * rank + 1, device="sim")
model(x)
model(x).sum().backward()
print(f"gradient {next(model.parameters()).grad.tolist()}")
dist.barrier()
dist.destroy_process_group()
