"""A weight that is frozen after one step with momentum.

Shows on 2 ranks: the frozen weight went from 0.750 to 0.625
"""

import torch
from _setup import Gain, engine_for, ones

model = torch.nn.Sequential(Gain(), Gain())
engine = engine_for(model, torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5))
values = []
for trainable in (True, False):
    model[0].requires_grad_(trainable)
    engine.backward(engine(ones()).sum())
    engine.step()
    values.append(model[0].w.ds_tensor[0].item())
print(f"the frozen weight went from {values[0]:.3f} to {values[1]:.3f}")
