"""One step of Adafactor on a matrix.

Shows on 2 ranks: the optimizer sees shapes [(2,)]
Shows on 2 ranks: the step is the plain model's: False
"""

import torch
from _setup import Gain, deepspeed, engine_for
from torch import nn


def build():
    model = Gain()
    model.w = nn.Parameter(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    return model, torch.optim.Adafactor(model.parameters(), lr=0.25)


x = torch.tensor([[1.0, 5.0], [2.0, 1.0]])
plain, optimizer = build()
plain(x).sum().backward()
optimizer.step()

model, optimizer = build()
engine = engine_for(model, optimizer)
engine.backward(engine(x.to("sim")).sum())
engine.step()
found = deepspeed.utils.safe_get_full_fp32_param(model.w).cpu()
print(f"the optimizer sees shapes {[tuple(each.shape) for each in optimizer.state]}")
print(f"the step is the plain model's: {torch.allclose(found, plain.w, atol=1e-3)}")
