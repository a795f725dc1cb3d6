"""An inner unit has never run when a sharded state is loaded, or when a backward ends.

Shows on 2 ranks: loading failed: 'FlatParameter' object has no attribute '_full_param_padded'
Shows on 2 ranks: backward failed: 'FlatParameter' object has no attribute '_full_param_padded'
"""

from _setup import fsdp, nested, ones, reporting
from torch import nn

shards = nested().local_state_dict()
with reporting("loading"):
    nested().load_local_state_dict(shards)

layer = nn.Linear(4, 4)
layer.spare = fsdp(nn.Linear(4, 4))
with reporting("backward"):
    fsdp(layer)(ones()).sum().backward()
