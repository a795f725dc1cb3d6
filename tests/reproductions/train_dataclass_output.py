"""An inner unit returns its output in a dataclass.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks with torch <2.13: backward failed: setStorage
"""

import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)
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
