"""The input's gradient is taken alone, and then a backward runs over the same graph.

Shows on 2 ranks: use_orig_params=False: backward needs a freed weight
Shows on 1 rank: use_orig_params=True: gradient None
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()
x = torch.full((2,), 1.0, requires_grad=True)


def product(w, x):
    """`w * x`, whose backward raises instead of reading freed memory."""

    def guard(_):
        if w.untyped_storage().nbytes() == 0:
            raise RuntimeError("backward needs a freed weight")

    y = w * x
    y.grad_fn.register_prehook(guard)
    return y


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return product(self.w, x)


for orig in (False, True):
    model = FSDP(Scale(), use_orig_params=orig, device_id=torch.device("cpu"))
    weight = next(model.parameters())
    loss = model(x).sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    try:
        loss.backward()
        print(f"use_orig_params={orig}: gradient {weight.grad}")
    except RuntimeError as error:
        print(f"use_orig_params={orig}: {error}")
dist.destroy_process_group()
