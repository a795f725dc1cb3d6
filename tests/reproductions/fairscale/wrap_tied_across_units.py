"""Two units share a weight.

Shows on 2 ranks: the weights are equal after a step: False
"""

import torch
from _setup import fsdp, train_step
from torch import nn

first, second = nn.Linear(4, 4), nn.Linear(4, 4)
second.weight = first.weight
model = fsdp(nn.Sequential(fsdp(first), fsdp(second)))
train_step(model, torch.optim.SGD(model.parameters(), lr=0.1))
state = model.state_dict()
print(f"the weights are equal after a step: {state['0.weight'].equal(state['1.weight'])}")
