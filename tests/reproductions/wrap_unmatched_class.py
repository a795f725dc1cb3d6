"""FSDP1 says nothing of a class policy that matches no module.

Shows on 2 ranks: units: 1, warnings: 0
"""

import warnings

from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

join("sim")
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to("sim")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    root = FSDP(model, auto_wrap_policy=ModuleWrapPolicy([nn.Conv1d]))
print(f"units: {len(FSDP.fsdp_modules(root))}, warnings: {len(caught)}")
