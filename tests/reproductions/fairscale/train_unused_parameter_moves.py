"""A step with weight decay, in a unit with a parameter that forward does not use.

Shows on 2 ranks: the unused parameter went from 1.0 to 0.5
"""

import torch
from _setup import fsdp, train_step
from torch import nn

layer = nn.Linear(4, 4)
layer.spare = nn.Parameter(torch.ones(()))
model = fsdp(layer)
train_step(model, torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.5))
print(f"the unused parameter went from 1.0 to {float(model.state_dict()['spare'])}")
