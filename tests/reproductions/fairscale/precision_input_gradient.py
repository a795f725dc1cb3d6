"""A plain layer feeds fp32 values to a root in mixed precision.

Shows on 2 ranks: the gradient of the layer before the root is None
"""

from _setup import device, fsdp, ones
from torch import nn

before = nn.Linear(4, 4).to(device)
model = fsdp(nn.Linear(4, 4), mixed_precision=True)
model(before(ones())).sum().backward()
print(f"the gradient of the layer before the root is {before.weight.grad}")
