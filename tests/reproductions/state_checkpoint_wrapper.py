"""A model with a `checkpoint_wrapper` in it saves its optimizer's state. That should load.

Shows on 2 ranks: load: Missing optimizer state for parameter
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x


model = FSDP(nn.Sequential(checkpoint_wrapper(Gain())))
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(4, device="sim")).sum().backward()
optimizer.step()
state = helpers.get_optimizer_state_dict(model, optimizer)
attempt("load", lambda: helpers.set_optimizer_state_dict(model, optimizer, state))
dist.destroy_process_group()
