"""FSDP2, over a layer whose rows are split over 2 more ranks, and one that is not split.

Shows on 4 ranks: clipping finds two meshes: True
Shows on 4 ranks: one row: _chunk_cat expects non-empty tensor
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

join("sim")
MESH = init_device_mesh("sim", (2, 2), mesh_dim_names=("shard", "tensor"))


def after_backward(rows):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, rows))
    parallelize_module(model[1], MESH["tensor"], ColwiseParallel(output_layouts=Replicate()))
    fully_shard(model, mesh=MESH["shard"])
    model(torch.ones(1, 4, device="sim")).sum().backward()
    return model


try:
    nn.utils.clip_grad_norm_(after_backward(4).parameters(), 1)
except Exception as error:
    print(f"clipping finds two meshes: {'mesh' in str(error)}")

# Only the ranks with the second part, which is empty, raise.
outcomes = [None] * 4
try:
    outcome = after_backward(1) and "no error"
except RuntimeError as error:
    outcome = str(error)
dist.all_gather_object(outcomes, outcome, dist.new_group(backend="gloo"))
print(f"one row: {outcomes[1]}")
