"""Steps should leave no tuples behind.

Shows on 2 ranks with torch <2.13: each step leaves tuples: True
"""

import gc

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import fully_shard

join("sim")

model = fully_shard(nn.Sequential(*(fully_shard(nn.Linear(4, 4)) for _ in range(3))))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
counts = []
for _ in range(3):
    for _ in range(20):
        model(torch.ones(4, device="sim")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    gc.collect()
    counts.append(sum(type(each) is tuple for each in gc.get_objects()))
print(f"each step leaves tuples: {counts[2] - counts[1] >= 20}")
dist.destroy_process_group()
