"""No rank uses `b`, so weight decay should leave it at 1.

Shows on 2 ranks: use_orig_params=False: b is 0.75
Shows on 2 ranks: use_orig_params=True: b is 0.75
"""

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()
x = torch.full((2,), 1.0 + 2 * rank)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.ones(2))
        self.b = nn.Parameter(torch.ones(2))

    def forward(self, x, names):
        return sum(getattr(self, name) * x for name in names)


for orig in (False, True):
    model = FSDP(Pair(), use_orig_params=orig, device_id=torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, weight_decay=1.0)
    model(x, "a").sum().backward()
    optimizer.step()
    print(f"use_orig_params={orig}: b is {model.state_dict()['b'][0]:g}")
dist.destroy_process_group()
