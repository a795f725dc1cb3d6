"""The checkpoint helpers read the optimizer of a model that is sharded over a group of its own.

Shows on 2 ranks with torch <2.13: the default group was used
"""

import contextlib

import torch
import torch.distributed as dist
from _ranks import join, rank, size
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()
group = [dist.new_group([each]) for each in range(size)][rank]

model = FSDP(nn.Linear(2, 2), process_group=group, device_id=torch.device("cpu"))
optimizer = torch.optim.Adam(model.parameters())
collectives = dist.group.WORLD._get_sequence_number_for_group
before = collectives()
with contextlib.suppress(ValueError):  # A group without rank 0: see state_within_group.py.
    get_optimizer_state_dict(model, optimizer)
print(f"the default group was {'used' if collectives() > before else 'left alone'}")
dist.barrier()
dist.destroy_process_group()
