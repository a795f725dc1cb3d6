"""A whole state is loaded into 16 layers. The peak should rise by about one layer, not by 8.

Shows on 2 ranks: the peak rises by at least 8 layers: True
"""

import copy

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp import (
    fully_shard,
)

join("sim")

model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(16)))
state = copy.deepcopy(model.state_dict())
fully_shard(model)
torch.sim.reset_peak_memory_stats()
before = torch.sim.memory_allocated()
helpers.set_model_state_dict(model, state, options=helpers.StateDictOptions(full_state_dict=True))
rise = (torch.sim.max_memory_allocated() - before) / (4 * 64 * 64)
print(f"the peak rises by at least 8 layers: {rise >= 8}")
dist.destroy_process_group()
