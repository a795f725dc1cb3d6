"""Containers go into a root under mixed precision, and come out of one.

Shows on 2 ranks: a defaultdict comes back as a dict
Shows on 2 ranks: a Size comes back as a tuple
Shows on 2 ranks: a tuple's tensor arrives in torch.float16
Shows on 2 ranks: a dataclass's tensor arrives in torch.float32
Shows on 2 ranks: a packed sequence's tensor arrives in torch.float32
Shows on 2 ranks: the caller's list has 0 entries
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from _setup import fsdp, ones
from torch import nn
from torch.nn.utils.rnn import PackedSequence


@dataclass
class Box:
    data: torch.Tensor


class Applying(nn.Linear):
    def forward(self, function, argument):
        return function(argument)


model = fsdp(Applying(4, 4))
for given in (defaultdict(list), torch.Size([1])):
    result = model(lambda each: each, given)
    print(f"a {type(given).__name__} comes back as a {type(result).__name__}")

model = fsdp(Applying(4, 4), mixed_precision=True)
print(f"a tuple's tensor arrives in {model(lambda each: each[0].dtype, (ones(),))}")
packed = PackedSequence(ones(), torch.tensor([3]))
for what, given in (("dataclass", Box(ones())), ("packed sequence", packed)):
    print(f"a {what}'s tensor arrives in {model(lambda each: each.data.dtype, given)}")

model(lambda each: each.append(1), notes := [])
print(f"the caller's list has {len(notes)} entries")
