"""Gradients in fp16, each of them 300, are clipped.

Shows on 2 ranks: the norm is inf, and the largest gradient is 0.0
"""

import torch
from _setup import fsdp, ones
from torch import nn

model = fsdp(nn.Linear(4, 4).half(), compute_dtype=torch.float16)
(100 * model(ones().half())).sum().backward()
norm = model.clip_grad_norm_(1.0).item()
print(f"the norm is {norm}, and the largest gradient is {model.params[0].grad.max().item()}")
