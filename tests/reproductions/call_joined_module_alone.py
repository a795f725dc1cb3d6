"""A head that is joined with the body runs three forwards and backwards after the root's.

Shows on 2 ranks with torch <2.13: got mixed torch.Tensor and DTensor
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import fully_shard

join("sim")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.body(x)


model = Model()
fully_shard([model.body, model.head])
hidden = fully_shard(model)(torch.ones(4, device="sim"))
for piece in range(3):
    attempt(piece, lambda: model.head(hidden.detach().requires_grad_()).sum().backward())
dist.destroy_process_group()
