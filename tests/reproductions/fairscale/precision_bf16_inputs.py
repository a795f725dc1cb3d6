"""A root that computes in bf16 gets an fp32 input.

Shows on 2 ranks: forward failed: mat1 and mat2 must have the same dtype, but got Half and BFloat16
"""

import torch
from _setup import fsdp, ones, reporting
from torch import nn

model = fsdp(nn.Linear(4, 4), mixed_precision=True, compute_dtype=torch.bfloat16)
with reporting("forward"):
    model(ones())
