"""An inner unit returns its output in a dataclass, or in a subclass of `dict`.

Shows on 2 ranks with torch <2.13: Output: setStorage
Shows on 2 ranks with torch <2.13: Batch: setStorage
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from _ranks import attempt, join, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

join()
mesh = init_device_mesh("cpu", (size,))


@dataclass
class Output:
    value: torch.Tensor


class Batch(dict):
    value = property(lambda self: self["value"])


class Boxed(nn.Linear):
    def forward(self, x):
        return self.box(value=super().forward(x))


def train(box):
    Boxed.box = box
    model = fully_shard(nn.Sequential(fully_shard(Boxed(4, 4), mesh=mesh)), mesh=mesh)
    model(torch.ones(3, 4, requires_grad=True)).value.sum().backward()


for box in (Output, Batch):
    attempt(box.__name__, partial(train, box))
dist.destroy_process_group()
