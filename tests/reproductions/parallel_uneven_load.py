"""FSDP2 loads a whole state into a layer whose rows are split over 2 ranks and sharded over 2.

Shows on 4 ranks: 12 rows: loaded
Shows on 4 ranks: 13 rows: AssertionError
"""

import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

join()
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor"))
for rows in (12, 13):
    model = parallelize_module(nn.Linear(4, rows), mesh["tensor"], ColwiseParallel())
    fully_shard(model, mesh=mesh["shard"])
    options = StateDictOptions(full_state_dict=True)
    try:
        set_model_state_dict(model, nn.Linear(4, rows).state_dict(), options=options)
        print(f"{rows} rows: loaded")
    except AssertionError as error:
        print(f"{rows} rows: {type(error).__name__}")
dist.destroy_process_group()
