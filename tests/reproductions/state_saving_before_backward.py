"""A checkpoint's state is read between a forward and its backward, after one step.

Shows on 2 ranks: with momentum 0.5 backward ran
Shows on 2 ranks: with momentum 0 backward finds a change in place
"""

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")  # FSDP's sharded state dict needs an accelerator.

for momentum in (0.5, 0):
    model = FSDP(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), device_id=rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=momentum)
    x = torch.ones(1, 2, device="sim")
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    loss = model(x).sum()
    get_state_dict(model, optimizer)  # Takes a step if the optimizer holds no state.
    try:
        loss.backward()
        print(f"with momentum {momentum} backward ran")
    except RuntimeError as error:
        cause = "a change in place" if "modified inplace" in str(error) else error
        print(f"with momentum {momentum} backward finds {cause}")
dist.barrier()
dist.destroy_process_group()
