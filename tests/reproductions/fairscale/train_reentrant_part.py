"""A reentrant checkpoint covers the second of a unit's two layers.

Shows on 2 ranks: out of bounds for storage of size 0
"""

from _setup import fsdp, ones, reporting
from torch import nn
from torch.utils.checkpoint import checkpoint


class Two(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant=True)


model = fsdp(Two(nn.Linear(4, 4), nn.Linear(4, 4)))
with reporting("backward"):
    model(ones()).sum().backward()
