"""Ranks that start from different parameters and buffers.

Shows on 2 ranks: by rank, weights [1.0, 1.0] and buffers [1.0, 2.0]
"""

import torch
import torch.distributed as dist
from _ranks import rank, size
from _setup import Gain, engine_for, ones

model = Gain(rank + 1.0)
model.register_buffer("offset", torch.tensor(rank + 1.0))
weight = engine_for(model)(ones())[-1].item()
seen = [None] * size
dist.all_gather_object(seen, (weight, model.offset.item()))
weights, buffers = map(list, zip(*seen, strict=True))
print(f"by rank, weights {weights} and buffers {buffers}")
