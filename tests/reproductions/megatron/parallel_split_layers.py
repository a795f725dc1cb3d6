"""A layer is split over two ranks by torch's own tensor parallelism, and then sharded.

Shows on 2 ranks: ColwiseParallel of 8: sharded
Shows on 2 ranks: RowwiseParallel of 3: RuntimeError: shape '[-1, 3]' is invalid
Shows on 2 ranks: RowwiseParallel of 8: AssertionError: [Megatron-FSDP] DTensor chunk metadata
"""

import os
from pathlib import Path

from _ranks import STORE, rank
from _setup import shard
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

LOG = Path(f"{STORE}-log")
mesh = init_device_mesh("sim", (1, 2), mesh_dim_names=("shard", "tensor"))
for style, features in ((ColwiseParallel, 8), (RowwiseParallel, 3), (RowwiseParallel, 8)):
    layer = parallelize_module(nn.Linear(features, 8, bias=False), mesh["tensor"], style())
    try:
        shard(nn.Sequential(layer), [nn.Linear], device_mesh=mesh)
        outcome = "sharded"
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    with LOG.open("a") as log:
        print(f"{style.__name__} of {features}: {outcome}", file=log)
# Rank 1 alone raises in the last turn. Rank 0 waits for it in a collective, until it has left.
print(LOG.read_text() * (rank == 0), flush=True)
os._exit(0)
