"""Weights of 1 are replaced by 2. Forward and the input's gradient should both show 2.

Shows on 2 ranks: FSDP2 new_data: 1.0 and 1.0
Shows on 2 ranks: FSDP1 new_data: 2.0 and 1.0
Shows on 2 ranks: FSDP1 assign: 1.0 and 1.0
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x


def new_data(model):
    for weight in model.parameters():
        weight.data = weight.data * 2


def assign(model):
    model.load_state_dict(
        {name: each * 2 for name, each in model.state_dict().items()}, assign=True
    )


for name, shard in {"FSDP1": FSDP, "FSDP2": fully_shard}.items():
    for replace in (new_data, assign):
        model = shard(nn.Sequential(shard(Gain())))
        model.state_dict()
        replace(model)
        x = torch.ones(4, device="sim", requires_grad=True)
        (output := model(x)).sum().backward()
        print(f"{name} {replace.__name__}: {output[0].item()} and {x.grad[0].item()}")
dist.destroy_process_group()
