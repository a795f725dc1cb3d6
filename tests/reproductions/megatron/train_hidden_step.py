"""`fully_shard_optimizer` takes a step on zero gradients, and it counts.

Shows on 2 ranks: AdamW's weight before any step: 0.95
Shows on 2 ranks: Adam's first step: 0.074, not 0.1
Shows on 2 ranks: damped momentum's first step: 0.05, not 0.1
"""

import torch
from _setup import finish, first, ones, optimize, shard
from torch import nn


def build(kind, **settings):
    plain = nn.Linear(4, 4, bias=False)
    nn.init.ones_(plain.weight)
    model = shard(plain, [nn.Linear])
    return model, optimize(model, kind, lr=0.1, **settings)


def first_step(kind, **settings):
    model, optimizer = build(kind, **settings)
    model(ones(4)).sum().backward()
    optimizer.step()
    return round(1 - first(model.module.weight), 3)


model, _ = build(torch.optim.AdamW, weight_decay=0.5)
print(f"AdamW's weight before any step: {first(model.module.weight)}")
print(f"Adam's first step: {first_step(torch.optim.Adam)}, not 0.1")
damped = first_step(torch.optim.SGD, momentum=0.9, dampening=0.5)
print(f"damped momentum's first step: {damped}, not 0.1")
finish()
