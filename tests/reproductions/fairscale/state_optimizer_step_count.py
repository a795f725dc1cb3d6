"""Adam is used again after its whole state has been gathered.

Shows on 2 ranks: gathering again failed: assert type(bufs
Shows on 2 ranks: the next step failed: API has changed, `state_steps`
"""

import torch
from _setup import nested, reporting, train_step

model = nested()
optimizer = torch.optim.Adam(model.parameters())
train_step(model, optimizer)
model.gather_full_optim_state_dict(optimizer)
with reporting("gathering again"):
    model.gather_full_optim_state_dict(optimizer)
with reporting("the next step"):
    train_step(model, optimizer)
