"""Under mixed precision a forward is dropped, and the next is used. The gradient should be 2.

Shows on 2 ranks: use_orig_params=False: gradient [1.0, 1.0]
Shows on 1 rank: use_orig_params=True: gradient None
"""

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision

join()
x = torch.full((2,), 1.0 + 2 * rank)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.w * x


precision = MixedPrecision(param_dtype=torch.bfloat16)
cpu = torch.device("cpu")
for orig in (False, True):
    model = FSDP(Scale(), mixed_precision=precision, use_orig_params=orig, device_id=cpu)
    weight = next(model.parameters())
    model(x)
    model(x).sum().backward()
    grad = None if weight.grad is None else weight.grad.tolist()
    print(f"use_orig_params={orig}: gradient {grad}")
dist.destroy_process_group()
