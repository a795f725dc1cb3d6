"""A checkpoint is loaded into a fresh model. One unit had never run before it was saved.

Shows on 2 ranks: FSDP1, sharded: Missing key in checkpoint state_dict: optimizer.state.idle.weight
Shows on 2 ranks: FSDP2, sharded: Missing key in checkpoint state_dict: optimizer.state.idle.weight
Shows on 2 ranks: FSDP2, whole: Missing optimizer state for parameter 'idle.weight'
"""

from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from _ranks import STORE, join, rank, size
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import (
    fully_shard,
)

join("sim")  # FSDP's sharded state dict needs an accelerator.


class Outer(nn.Module):
    def __init__(self, shard):
        super().__init__()
        self.used = nn.Linear(2, 2, bias=False)
        self.idle = shard(nn.Linear(2, 2, bias=False))

    def forward(self, x):
        return self.used(x)


def build(shard):
    model = shard(Outer(shard))
    return model, torch.optim.Adam(model.parameters())


def state(pair):
    return dict(zip(("model", "optimizer"), helpers.get_state_dict(*pair), strict=True))


libraries = {
    "FSDP1": partial(FSDP, device_id=rank),
    "FSDP2": partial(fully_shard, mesh=init_device_mesh("sim", (size,))),
}
for name, shard in libraries.items():
    model, optimizer = build(shard)
    model(torch.ones(2, device="sim")).sum().backward()
    optimizer.step()
    dcp.save(state((model, optimizer)), checkpoint_id=f"{STORE}.{name}")
    try:
        dcp.load(state(build(shard)), checkpoint_id=f"{STORE}.{name}")
    except dcp.CheckpointException as error:
        print(f"{name}, sharded: {error.failures[0][0]}")

options = helpers.StateDictOptions(full_state_dict=True)
whole = helpers.get_optimizer_state_dict(model, optimizer, options=options)
try:
    helpers.set_optimizer_state_dict(*build(shard), whole, options=options)
except RuntimeError as error:
    print(f"FSDP2, whole: {error}")
dist.barrier()
dist.destroy_process_group()
