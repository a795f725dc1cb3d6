"""Gradients of 2048 and 2 under `no_sync`, and then 2, in bfloat16 with fp32 reduction.

Shows on 2 ranks: gradient 2048.0, not 2052
"""

import torch
from _setup import device, fsdp
from torch import nn

low = {"mixed_precision": True, "compute_dtype": torch.bfloat16, "fp32_reduce_scatter": True}
model = fsdp(nn.Linear(2, 1, bias=False), **low)


def backward(value):
    model(torch.full((2,), value, dtype=torch.bfloat16, device=device)).sum().backward()


with model.no_sync():
    backward(2048.0)
    backward(2.0)
backward(2.0)
print(f"gradient {next(model.parameters()).grad[0].item()}, not 2052")
