"""A non-reentrant checkpoint around a unit, with and without torch's early stop.

Shows on 2 ranks: backward without early stop failed: setStorage
Shows on 2 ranks: backward failed: expected to be in states
"""

from _setup import fsdp, ones, reporting
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop


class Around(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant=False)


def loss():
    return fsdp(Around(nn.Linear(4, 4), fsdp(nn.Linear(4, 4))))(ones()).sum()


with set_checkpoint_early_stop(False), reporting("backward without early stop"):
    loss().backward()
with reporting("backward"):
    loss().backward()
