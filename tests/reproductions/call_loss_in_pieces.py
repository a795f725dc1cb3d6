"""An inner unit runs three forwards and backwards by itself. Its gradient should be 3.

Shows on 2 ranks: torch.float32: 3.0
Shows on 2 ranks: torch.bfloat16: 1.0
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x


x = torch.ones(4, device="sim")
for dtype in (torch.float32, torch.bfloat16):
    body, precision = Gain(), MixedPrecision(dtype)
    body.head = FSDP(Gain(), mixed_precision=precision)
    root = FSDP(body, mixed_precision=precision)
    hidden = root(x)
    for _ in range(3):
        root.head(hidden.detach().requires_grad_()).sum().backward()
    hidden.sum().backward()
    print(f"{dtype}: {next(root.head.parameters()).grad[0].item()}")
dist.destroy_process_group()
