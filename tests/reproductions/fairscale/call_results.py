"""A unit returns its input beside its output.

Shows on 2 ranks: the input as a result failed: attempting to assign a gradient with dtype
Shows on 2 ranks: without buckets it works
"""

import torch
from _setup import fsdp, ones, reporting
from torch import nn


class Root(nn.Module):
    def __init__(self, script, *units):
        super().__init__()
        self.script, self.own, self.units = script, nn.Linear(4, 4), nn.ModuleList(units)

    def forward(self, x):
        return self.script(self.own(x), *self.units)


class WithInput(nn.Linear):
    def forward(self, x):
        return x, super().forward(x)


def return_input(**more):
    low = {"mixed_precision": True, "compute_dtype": torch.bfloat16, **more}
    model = fsdp(Root(lambda x, unit: sum(unit(x)), fsdp(WithInput(4, 4), **low)), **low)
    model(ones().bfloat16()).sum().backward()


with reporting("the input as a result"):
    return_input()
return_input(bucket_cap_mb=0)
print("without buckets it works")
