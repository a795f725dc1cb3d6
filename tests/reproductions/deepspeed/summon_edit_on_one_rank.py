"""An edit of two gathered parameters that names no modifier rank, and so is meant to be discarded.

Shows on 1 rank: the master is 1.0, and forward uses 5.0
Shows on 2 ranks: the master is 1.0, and forward uses 1.0
"""

from _setup import BF16, Gain, deepspeed, engine_for, master, ones
from torch import nn

model = nn.Sequential(Gain(), Gain())
engine = engine_for(model, **BF16)
with deepspeed.zero.GatheredParameters(model.parameters()):
    model[0].w.data.fill_(5)
print(f"the master is {master(model[0].w)}, and forward uses {engine(ones())[0].item()}")
