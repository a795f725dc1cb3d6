"""An offloaded model is moved to its device after a backward. It should train on, or refuse.

Shows on 2 ranks: FSDP2 state: Attempted to set the storage of a tensor
Shows on 2 ranks: FSDP1 step: Expected all tensors to be on the same device
Shows on 2 ranks: original parameters: attempting to assign a gradient with device type
"""

from functools import partial

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x


def trained(model):
    model(torch.ones(4, device="sim")).sum().backward()
    return model


model = trained(fully_shard(Gain(), offload_policy=CPUOffloadPolicy())).to("sim")
attempt("FSDP2 state", model.state_dict)

model = trained(FSDP(Gain(), cpu_offload=CPUOffload(True))).to("sim")
model.state_dict()
attempt("FSDP1 step", torch.optim.SGD(model.parameters()).step)

model = trained(FSDP(Gain(), cpu_offload=CPUOffload(True), use_orig_params=True))
model.zero_grad()
model.to("sim").state_dict()
attempt("original parameters", partial(trained, model))
dist.destroy_process_group()
