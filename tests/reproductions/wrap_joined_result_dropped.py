"""Two modules are one unit, and the loss uses only the first one's result.

Shows on 2 ranks: as two units: None
Shows on 2 ranks: as one: setStorage
"""

from functools import partial

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import fully_shard

join("sim")


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4, device="sim"), nn.Linear(4, 4, device="sim")

    def forward(self, x):
        self.b(y := self.a(x))
        return y


def train(joined):
    model = Root()
    for unit in [[model.a, model.b]] if joined else [model.a, model.b]:
        fully_shard(unit)
    fully_shard(model)(torch.ones(3, 4, device="sim", requires_grad=True)).sum().backward()


attempt("as two units", partial(train, False))
attempt("as one", partial(train, True))
dist.destroy_process_group()
