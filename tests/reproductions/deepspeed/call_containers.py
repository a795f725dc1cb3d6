"""A module appends to a list that it is given, and another returns a dataclass.

Shows on 2 ranks: entries in the caller's list: 0
Shows on 2 ranks: entries in the caller's dict: 1
Shows on 2 ranks: a dataclass: The size of tensor a (2) must match the size of tensor b (0)
"""

from dataclasses import dataclass

import torch
from _ranks import attempt
from _setup import Gain, engine_for, ones


class Notes(Gain):
    def forward(self, x, listed, named):
        listed.append(1)
        named["seen"] = 1
        return self.w * x


@dataclass(frozen=True)
class Result:
    value: torch.Tensor


class Packs(Gain):
    def forward(self, x):
        return Result(self.w * x)


listed, named = [], {}
engine_for(Notes())(ones(), listed, named)
print(f"entries in the caller's list: {len(listed)}")
print(f"entries in the caller's dict: {len(named)}")

engine = engine_for(Packs())
result = engine(ones(requires_grad=True))
attempt("a dataclass", lambda: engine.backward(result.value.sum()))
