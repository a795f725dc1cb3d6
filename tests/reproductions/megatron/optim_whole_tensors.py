"""Adafactor raises. Muon communicates for each gradient, and a rank with an empty shard has none.

That also parts the ranks in torch's `clip_grad_norm_`, so the adapter has no `plain_clip`.

Shows on 2 ranks: in-place operations that require placement changes are not supported
Shows on 2 ranks: the number of gradients on each rank: [1, 2]
Shows on 2 ranks: Mismatched collectives
"""

import torch
import torch.distributed as dist
from _setup import finish, ones, optimize, printing_errors, shard
from torch import nn


def build():
    plain = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False))
    return shard(plain, [nn.Linear])


with printing_errors():
    optimize(build(), torch.optim.Adafactor)

model, counts = build(), [None, None]
model(ones(4)).sum().backward()
dist.all_gather_object(counts, sum(each.grad is not None for each in model.parameters()))
print(f"the number of gradients on each rank: {sorted(counts)}")

with printing_errors():
    optimize(build(), torch.optim.Muon)
    dist.all_reduce(ones(3).detach())
finish()
