"""A trained module with a layer outside its inner unit is wrapped again.

Shows on 2 ranks: the new root manages 0 parameters
Shows on 2 ranks: forward failed
"""

from _setup import fsdp, ones, reporting
from torch import nn

plain = nn.Sequential(nn.Linear(4, 4), fsdp(nn.Linear(4, 4)))
fsdp(plain)(ones()).sum().backward()
model = fsdp(plain)
print(f"the new root manages {len(model.params)} parameters")
with reporting("forward"):
    model(ones())
