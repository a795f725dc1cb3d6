"""A wrapped model is copied. That should work, or be refused in plain words.

Shows on 2 ranks: flat parameters: Output 0 of View
Shows on 2 ranks: original parameters: cannot pickle
"""

import copy

import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")

for name, original in {"flat parameters": False, "original parameters": True}.items():
    model = FSDP(nn.Linear(4, 4, device="sim"), use_orig_params=original)
    attempt(name, lambda model=model: copy.deepcopy(model))
dist.destroy_process_group()
