"""The root returns a view, which its caller changes in place.

Shows on 2 ranks: backward failed: expected to be in states
"""

from _setup import fsdp, ones, reporting
from torch import nn


class Viewing(nn.Linear):
    def forward(self, x):
        return super().forward(x).view(-1)


output = fsdp(Viewing(4, 4))(ones())
with reporting("backward"):
    output.add_(1).sum().backward()
