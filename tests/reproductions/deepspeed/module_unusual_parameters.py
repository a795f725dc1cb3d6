"""A parameter that is transposed in memory, and one without elements.

Shows on 2 ranks: transposed: self.stride(-1) must be 1 to view Float as Byte
Shows on 2 ranks: empty: torch.cat(): expected a non-empty list of Tensors
"""

import torch
from _ranks import attempt
from _setup import Gain, engine_for, ones
from torch import nn


def forward_with(value):
    model = Gain()
    model.other = nn.Parameter(value)
    return engine_for(model)(ones())


attempt("transposed", lambda: forward_with(torch.ones(3, 2).T))
attempt("empty", lambda: forward_with(torch.ones(0, 3)))
