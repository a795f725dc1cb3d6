"""Weights that are tied on the meta device are materialised once for each module.

Shows on 2 ranks: KeyError: Parameter containing
"""

import torch
from _setup import finish, printing_errors, shard
from torch import nn

with torch.device("meta"):
    plain = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
plain[1].weight = plain[0].weight
with printing_errors():
    shard(plain, [nn.Sequential], init_model_with_meta_device=True)
finish()
