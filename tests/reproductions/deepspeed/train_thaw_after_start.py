"""A weight that is frozen at the start, and thawed before the first step.

Shows on 2 ranks: after a step the thawed weight is 1.0, and the other one 0.75
"""

import torch
from _setup import Gain, engine_for, ones

model = torch.nn.Sequential(Gain().requires_grad_(False), Gain())
engine = engine_for(model)
model[0].requires_grad_(True)
engine.backward(engine(ones()).sum())
engine.step()
thawed, other = (gain.w.ds_tensor[0].item() for gain in model)
print(f"after a step the thawed weight is {thawed}, and the other one {other}")
