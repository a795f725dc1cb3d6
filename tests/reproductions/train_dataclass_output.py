"""An inner unit returns its output in a dataclass.

Shows on 2 ranks with torch <2.13: backward failed: setStorage
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

join()
mesh = init_device_mesh("cpu", (size,))


@dataclass
class Output:
    value: torch.Tensor


class Boxed(nn.Linear):
    def forward(self, x):
        return Output(super().forward(x))


model = fully_shard(nn.Sequential(fully_shard(Boxed(4, 4), mesh=mesh)), mesh=mesh)
try:
    model(torch.ones(3, 4, requires_grad=True)).value.sum().backward()
except RuntimeError as error:
    print(f"backward failed: {error}")
dist.destroy_process_group()
