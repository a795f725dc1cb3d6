"""Faults of larger worlds that show on one rank too, in other words or under other options.

Shows on 1 rank: FSDP1 inference: Inplace update to inference tensor outside InferenceMode
Shows on 1 rank: FSDP1 twice: setStorage
Shows on 1 rank: FSDP1 outside: Output 0 of View
Shows on 1 rank with torch <2.16: FSDP2 conversion: attempting to assign a gradient with dtype
Shows on 1 rank with torch >=2.16: FSDP2 conversion: torch.float32
Shows on 1 rank: FSDP2 inference: Inference tensors
"""

from functools import partial

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, fully_shard

join("sim")
x = torch.ones(3, 4, device="sim", requires_grad=True)
layer = partial(nn.Linear, 4, 4, device="sim")
in_bf16 = partial(FSDP, mixed_precision=MixedPrecision(torch.bfloat16))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return x * self.weight


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.unit = layer(), FSDP(layer())

    def forward(self, x):
        return self.own(x) + self.unit.weight.sum()


def inference(model):
    with torch.inference_mode():
        model(x)
    model(x).sum().backward()


def twice(model):
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    loss.backward()


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def conversion(model):
    model(x).sum().backward()
    model.zero_grad()
    output = model.bfloat16()(x.bfloat16())
    output.sum().backward()
    return output.dtype


attempt("FSDP1 inference", partial(inference, in_bf16(layer())))
attempt("FSDP1 twice", partial(twice, in_bf16(nn.Sequential(in_bf16(layer())))))
attempt("FSDP1 outside", partial(train, FSDP(Parent())))
attempt("FSDP2 conversion", partial(conversion, fully_shard(Gain())))
attempt("FSDP2 inference", partial(inference, fully_shard(layer())))
dist.destroy_process_group()
