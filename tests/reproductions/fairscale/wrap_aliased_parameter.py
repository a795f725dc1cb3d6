"""One module holds a parameter under two names.

Shows on 2 ranks: training failed: found unsharded parameter: alias
"""

from _setup import fsdp, ones, reporting
from torch import nn

layer = nn.Linear(4, 4)
layer.alias = layer.weight
with reporting("training"):
    fsdp(layer)(ones()).sum().backward()
