"""FSDP1 with original parameters, over a layer whose rows are split over 2 more ranks.

Shows on 4 ranks: the norm of sixteen gradients of 1: 2.828
Shows on 4 ranks: tied weights are stored 2 times
Shows on 4 ranks: after no_sync: Attempted to access the data pointer on an invalid python storage
Shows on 4 ranks: the last rank's momentum is restored: False
Shows on 4 ranks: a whole state: Error(s) in loading state_dict
Shows on 4 ranks: through the helpers: Error(s) in loading state_dict
Shows on 4 ranks: 7 rows: Mismatched collectives
Shows on 4 ranks: one shard: Cannot writeback when the parameter shape changes
"""

import copy

import torch
import torch.distributed as dist
from _ranks import attempt, join, rank
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

join("sim")
torch.manual_seed(0)
DEVICE = torch.device("sim", rank)
MESH = init_device_mesh("sim", (2, 2), mesh_dim_names=("shard", "tensor"))
X = torch.ones(1, 4, device=DEVICE)


def split(rows=4, mesh=MESH):
    style = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(nn.Linear(4, rows, bias=False), mesh["tensor"], style)


def shard(module, mesh=MESH["shard"], **more):
    return Fsdp(module, device_mesh=mesh, use_orig_params=True, device_id=DEVICE, **more)


def of_all_ranks(value):
    values = [None] * 4
    dist.all_gather_object(values, value)
    return values


model = shard(split())
model(X).sum().backward()
print(f"the norm of sixteen gradients of 1: {model.clip_grad_norm_(100).item():.3f}")

tied = nn.Sequential(split(), split())
tied[1].weight = tied[0].weight
print(f"tied weights are stored {len(list(shard(tied).parameters()))} times")

model = shard(split())
with model.no_sync():
    model(X).sum().backward()
attempt("after no_sync", lambda: model(X))

model = shard(split())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
(model(X) * torch.arange(4, device=DEVICE)).sum().backward()
optimizer.step()
(before,) = copy.deepcopy([each["momentum_buffer"] for each in optimizer.state.values()])
weights, moments = get_state_dict(model, optimizer)
set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
(after,) = [each["momentum_buffer"] for each in optimizer.state.values()]
print(f"the last rank's momentum is restored: {of_all_ranks(torch.equal(before, after))[-1]}")

state, whole = {"weight": torch.ones(4, 4)}, StateDictOptions(full_state_dict=True)
attempt("a whole state", lambda: shard(split()).load_state_dict(state))
attempt("through the helpers", lambda: set_model_state_dict(shard(split()), state, options=whole))

names = ("replicate", "shard", "tensor")
hybrid = init_device_mesh("sim", (2, 1, 2), mesh_dim_names=names)
model = shard(
    split(mesh=hybrid), hybrid[names[:2]], sharding_strategy=ShardingStrategy.HYBRID_SHARD
)
attempt("one shard", lambda: [model(X).sum().backward() for _ in range(2)])

attempt("7 rows", lambda: get_model_state_dict(shard(split(7))))
dist.barrier()
