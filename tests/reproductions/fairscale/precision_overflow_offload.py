"""Under CPU offload, the gradient overflows in one rank's shard only.

Shows on 2 ranks: the ranks' scales are [4.0, 8.0]
"""

import torch
import torch.distributed as dist
from _ranks import size
from _setup import device, fsdp
from torch import nn

# isort: split
from fairscale.optim.grad_scaler import ShardedGradScaler

model = fsdp(nn.Linear(4, 1, bias=False), move_params_to_cpu=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = ShardedGradScaler(init_scale=8.0)
scaler.scale(model(torch.tensor([[torch.inf, 1, 1, 1]], device=device)).sum()).backward()
scaler.step(optimizer)
scaler.update()
scales = [None] * size
dist.all_gather_object(scales, scaler.get_scale())
print(f"the ranks' scales are {scales}")
