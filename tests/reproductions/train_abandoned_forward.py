"""Under mixed precision a forward is dropped, and the next is used. The gradient should be 2.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: gradient [1.0, 1.0]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)
x = torch.full((2,), 1.0 + 2 * rank)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.w * x


precision = MixedPrecision(param_dtype=torch.bfloat16)
model = FSDP(Scale(), mixed_precision=precision, device_id=torch.device("cpu"))
model(x)
model(x).sum().backward()
print(f"gradient {next(model.parameters()).grad.tolist()}")
dist.destroy_process_group()
