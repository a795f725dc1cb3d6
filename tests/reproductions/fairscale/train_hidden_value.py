"""The loss uses a value that a unit kept from its forward, and not its output.

Shows on 2 ranks: backward failed: expected to be in states
"""

from _setup import fsdp, ones, reporting
from torch import nn


class Keeping(nn.Linear):
    def forward(self, x):
        self.hidden = super().forward(x)
        return self.hidden * 2


layer = Keeping(4, 4)
fsdp(layer)(ones())
with reporting("backward"):
    layer.hidden.sum().backward()
