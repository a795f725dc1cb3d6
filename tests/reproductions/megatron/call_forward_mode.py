"""The autograd function on a unit's inputs has no derivative in forward mode.

Shows on 2 ranks: You must implement the jvp function
"""

import importlib

import torch
from torch import nn
from torch.autograd import forward_ad

# torch scripts its formulas at the first dual tensor, and cannot once CUDA means the simulator.
with forward_ad.dual_level():
    forward_ad.make_dual(torch.ones(1), torch.ones(1))
setup = importlib.import_module("_setup")

model = setup.shard(nn.Sequential(nn.Linear(4, 4)), [nn.Linear])
with setup.printing_errors(), forward_ad.dual_level():
    model(forward_ad.make_dual(setup.ones(4), setup.ones(4).detach()))
setup.finish()
