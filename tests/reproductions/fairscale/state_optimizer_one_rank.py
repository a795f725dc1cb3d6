"""The whole optimizer state of a model in a group of one rank.

Shows on 2 ranks: gathering failed: 'FlatParameter' object has no attribute '_full_param_padded'
"""

import torch
import torch.distributed as dist
from _ranks import rank, size
from _setup import nested, reporting, train_step

groups = [dist.new_group([each]) for each in range(size)]
model = nested(process_group=groups[rank])
optimizer = torch.optim.Adam(model.parameters())
train_step(model, optimizer)
with reporting("gathering"):
    model.gather_full_optim_state_dict(optimizer)
