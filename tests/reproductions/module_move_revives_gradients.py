"""A model is moved to the device that it is on, after `zero_grad`. Each pass's gradient is 1.

Shows on 2 ranks: without the move: 1.0
Shows on 2 ranks: with the move: 2.0
Shows on 2 ranks: with set_to_none=False: 1.0
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")
x = torch.ones(4, device="sim")
courses = {
    "without the move": (False, True),
    "with the move": (True, True),
    "with set_to_none=False": (True, False),
}
for name, (move, set_to_none) in courses.items():
    model = FSDP(nn.Linear(4, 4, bias=False, device="sim"), use_orig_params=True)
    optimizer = torch.optim.SGD(model.parameters())
    model(x).sum().backward()
    optimizer.zero_grad(set_to_none)
    if move:
        model.to("sim")
    model(x).sum().backward()
    print(f"{name}: {next(model.parameters()).grad.max().item()}")
dist.destroy_process_group()
