"""A transposed matrix is loaded from rank 0. That should work.

Shows on 1 rank: load: Tensors must be contiguous
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp import (
    fully_shard,
)

join("sim")

model = fully_shard(nn.Linear(4, 4, bias=False, device="sim"))
options = helpers.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
state = {"weight": torch.ones(4, 4).T}
attempt("load", lambda: helpers.set_model_state_dict(model, state, options=options))
dist.destroy_process_group()
