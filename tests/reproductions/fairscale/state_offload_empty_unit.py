"""The state dict of an offloaded root whose parameters all lie in an inner unit.

Shows on 2 ranks: state_dict failed: list index out of range
"""

from _setup import fsdp, reporting
from torch import nn

inner = fsdp(nn.Linear(4, 4), move_params_to_cpu=True)
model = fsdp(nn.Sequential(inner), move_params_to_cpu=True)
with reporting("state_dict"):
    model.state_dict()
