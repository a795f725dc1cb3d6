"""The whole state of plain SGD is read, and loaded again.

Shows on 2 ranks: AssertionError: Expected device to be set
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    fully_shard,
)

join()

model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (size,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
options = helpers.StateDictOptions(full_state_dict=True)
state = helpers.get_optimizer_state_dict(model, optimizer, options=options)
try:
    helpers.set_optimizer_state_dict(model, optimizer, state, options=options)
except AssertionError as error:
    print(f"AssertionError: {error}")
dist.barrier()
dist.destroy_process_group()
