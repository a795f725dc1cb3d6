"""Two equal backward passes under CPU offload.

Shows on 2 ranks: the second backward leaves 1.0 times the first gradient
"""

from _setup import fsdp, ones
from torch import nn

model = fsdp(nn.Linear(4, 4), move_params_to_cpu=True)
(shard,) = model.parameters()
sums = []
for _ in range(2):
    model(ones()).sum().backward()
    sums.append(float(shard.grad.sum()))
print(f"the second backward leaves {sums[1] / sums[0]} times the first gradient")
