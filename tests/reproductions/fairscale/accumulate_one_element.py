"""Two backwards through a unit of one element. Each has the gradient 1 on both ranks.

Shows on 2 ranks: 1 + 1 = 1.5
"""

from _setup import fsdp, ones
from torch import nn

model = fsdp(nn.Linear(1, 1, bias=False))
for _ in range(2):
    model(ones(1)).mean().backward()
print(f"1 + 1 = {model.params[0].grad.item():.1f}")
