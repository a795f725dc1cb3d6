"""A sharded checkpoint of a model and its optimizer, where the last rank holds no element.

Shows on 2 ranks: Missing key in checkpoint state_dict: optimizer.param_groups
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from _ranks import STORE, join
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()
folder = f"{STORE}.checkpoint"

model = FSDP(nn.Linear(1, 1, bias=False), device_id=torch.device("cpu"))
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(1)).sum().backward()
optimizer.step()
state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
dcp.save(state, checkpoint_id=folder)
try:
    dcp.load(state, checkpoint_id=folder)
except dcp.CheckpointException as error:
    print(f"loading failed: {error}")
dist.destroy_process_group()
