"""A hook saves `w` under an earlier name. The state dict should have that name.

Shows on 2 ranks: state dict: 'Gain' object has no attribute 'gamma'
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp import (
    fully_shard,
)

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x


model = Gain()
model.register_state_dict_post_hook(
    lambda _, state, *more: state.update({"0.gamma": state.pop("0.w")})
)
attempt("state dict", lambda: helpers.get_model_state_dict(fully_shard(nn.Sequential(model))))
dist.destroy_process_group()
