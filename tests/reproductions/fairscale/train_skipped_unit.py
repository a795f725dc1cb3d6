"""A unit that has run before is left out of a step.

Shows on 2 ranks: backward failed: expected to be in states [<TrainingState.BACKWARD_POST
"""

from _setup import fsdp, ones, reporting
from torch import nn


class Skipping(nn.Sequential):
    def forward(self, x, skip):
        return self[0](x) if skip else super().forward(x)


model = fsdp(Skipping(nn.Linear(4, 4), fsdp(nn.Linear(4, 4))))
model(ones(), skip=False).sum().backward()
with reporting("backward"):
    model(ones(), skip=True).sum().backward()
