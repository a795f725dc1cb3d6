"""The whole state of plain SGD, gathered and loaded again, for a model of two units.

Shows on 2 ranks: loading failed: loaded state dict contains a parameter group that doesn't match
"""

import torch
from _ranks import rank
from _setup import nested, reporting, train_step

model = nested()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
train_step(model, optimizer)
whole = model.gather_full_optim_state_dict(optimizer)
if rank == 0:
    with reporting("loading"):
        optimizer.load_state_dict(model.get_shard_from_optim_state_dict(whole))
