"""Weight decay, and a module and a parameter that no forward uses.

Shows on 2 ranks: from 1.0, the unused module moved to 0.5 and the unused parameter to 0.5
"""

import torch
from _setup import Gain, engine_for, master, ones
from torch import nn

model = Gain()
model.idle, model.spare = Gain(), nn.Parameter(torch.ones(2))
engine = engine_for(model, torch.optim.SGD(model.parameters(), lr=0.5, weight_decay=1.0))
engine.backward(engine(ones()).sum())
engine.step()
idle, spare = master(model.idle.w), master(model.spare)
print(f"from 1.0, the unused module moved to {idle} and the unused parameter to {spare}")
