"""Units return a second tensor: their input, or one that has a dropped result's address.

Shows on 2 ranks: the input as a result failed: attempting to assign a gradient with dtype
Shows on 2 ranks: without buckets it works
Shows on 2 ranks: a reused address failed: setStorage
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

dropped = set()


class WithSpares(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        # Leave nothing to chance: of many equal outputs, take one at a dropped result's address.
        outputs = [y + 0 for _ in range(1000)]
        output = next((each for each in outputs if id(each) in dropped), y)
        return [y * 2 for _ in range(100)], output


def drop_spares(x, *units):
    for unit in units:
        spares, x = unit(x)
        dropped.update(map(id, spares))
        del spares
    return x


model = fsdp(Root(drop_spares, fsdp(WithSpares(4, 4)), fsdp(WithSpares(4, 4))))
with reporting("a reused address"):
    model(ones()).sum().backward()
