"""Each rank uses another parameter of one module, with inputs of 2 and of 4.

Shows on 2 ranks: in place of all 1 and all 2, the gradients are [3.0, 0.0] and [0.0, 3.0]
"""

import torch
from _ranks import rank
from _setup import deepspeed, engine_for, ones
from torch import nn


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x * (self.b if rank else self.a)


model = Either()
engine = engine_for(model)
engine.backward(engine(ones() * 2 * (rank + 1)).sum())
a, b = (deepspeed.utils.safe_get_full_grad(each).tolist() for each in (model.a, model.b))
print(f"in place of all 1 and all 2, the gradients are {a} and {b}")
