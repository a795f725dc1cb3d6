"""A gradient penalty, a derivative in forward mode and a second backward should all work.

Shows on 2 ranks: FSDP1 penalty: setStorage
Shows on 2 ranks: FSDP2 penalty: setStorage
Shows on 2 ranks: FSDP1 twice: setStorage
Shows on 2 ranks with torch >=2.13: FSDP2 forward_mode: A custom Function's forward is returning
"""

from functools import partial

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard

join("sim")


def penalty(model, x):
    (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    grad.square().sum().backward()


def twice(model, x):
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    loss.backward()


def forward_mode(model, x):
    with forward_ad.dual_level():
        model(forward_ad.make_dual(x, torch.ones_like(x)))


for name, shard in {"FSDP1": FSDP, "FSDP2": fully_shard}.items():
    for use in (penalty, twice, forward_mode):
        layers = [shard(nn.Sequential(nn.Linear(4, 4, device="sim"), nn.Tanh())) for _ in range(2)]
        x = torch.ones(3, 4, device="sim", requires_grad=True)
        attempt(f"{name} {use.__name__}", partial(use, shard(nn.Sequential(*layers)), x))
dist.destroy_process_group()
