"""An inner unit returns its output in a dataclass.

Shows on 2 ranks: backward failed: setStorage
"""

from dataclasses import dataclass

import torch
from _setup import fsdp, ones, reporting
from torch import nn


@dataclass
class Output:
    value: torch.Tensor


class Boxed(nn.Linear):
    def forward(self, x):
        return Output(super().forward(x))


model = fsdp(nn.Sequential(fsdp(Boxed(4, 4))))
with reporting("backward"):
    model(ones()).value.sum().backward()
