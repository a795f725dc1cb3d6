"""Each rank reads the state of a model that is sharded over a group of its own.

Shows on 2 ranks: FSDP on the last rank: Global rank 0 is not part of group
"""

import torch
import torch.distributed as dist
from _ranks import join, rank, size
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()
group = [dist.new_group([each]) for each in range(size)][rank]
seen = {}

model = FSDP(nn.Linear(2, 2), process_group=group, device_id=torch.device("cpu"))
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(2)).sum().backward()
optimizer.step()
try:
    seen["FSDP"] = f"keys {list(FSDP.optim_state_dict(model, optimizer, group=group))}"
except ValueError as error:
    seen["FSDP"] = str(error)

ranks = [None] * size
dist.all_gather_object(ranks, seen)
for name, text in ranks[-1].items():
    print(f"{name} on the last rank: {text}")
dist.destroy_process_group()
