"""The default precision casts every floating-point and complex tensor of a model to fp32.

Shows on 2 ranks: frozen bf16: torch.float32, float64: torch.float32, complex: torch.float32
"""

import torch
from _setup import start
from torch import nn

model = nn.Sequential(nn.Linear(4, 4).bfloat16().requires_grad_(False), nn.Linear(4, 4).double())
model.register_buffer("rotation", torch.ones(2, dtype=torch.complex64))
state = start().setup_module(model).state_dict()
low, wide, rotation = (state[name].dtype for name in ("0.weight", "1.weight", "rotation"))
print(f"frozen bf16: {low}, float64: {wide}, complex: {rotation}")
