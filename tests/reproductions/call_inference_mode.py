"""A model is evaluated under `inference_mode` before its first step. It should then train.

Shows on 2 ranks: FSDP1: The `grad_fn` is needed
Shows on 2 ranks: FSDP2: Inference tensors cannot be saved for backward
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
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


x = torch.ones(4, device="sim", requires_grad=True)
for name, shard in {"FSDP1": FSDP, "FSDP2": fully_shard}.items():
    model = shard(Gain())
    with torch.inference_mode():
        model(x)
    attempt(name, lambda model=model: model(x).sum().backward())
dist.destroy_process_group()
