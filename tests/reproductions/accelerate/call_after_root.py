"""On FSDP1 the root's results are cast to fp32, and a unit that is called with them does not cast.

Shows on 2 ranks: the root gives torch.float32
Shows on 2 ranks: a unit after it: mat1 and mat2 must have the same dtype
Shows on 2 ranks: under autocast: torch.bfloat16
"""

import torch
from _ranks import attempt
from _setup import start
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.body(x)


accelerator = start(1, "bf16")
model = accelerator.prepare(Model())
hidden = model(torch.ones(2, 4, device="sim"))
print(f"the root gives {hidden.dtype}")
with accelerator.autocast():
    print(f"under autocast: {model.head(hidden).dtype}")
attempt("a unit after it", lambda: model.head(hidden))
