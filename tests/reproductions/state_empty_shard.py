"""A sharded checkpoint of a model and its optimizer, where the last rank holds no element.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: Missing key in checkpoint state_dict: optimizer.param_groups
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)
folder = f"{sys.argv[3]}.checkpoint"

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
