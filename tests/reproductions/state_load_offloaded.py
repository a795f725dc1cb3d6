"""A whole state is loaded into a model with offloaded parameters and a buffer. It needs a device.

Shows on 2 ranks: loading failed: Multiple devices found
"""

import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

join("sim")
mesh = init_device_mesh("sim", (size,))

model = fully_shard(nn.BatchNorm1d(2), mesh=mesh, offload_policy=CPUOffloadPolicy())
options = helpers.StateDictOptions(full_state_dict=True)
try:
    helpers.set_model_state_dict(model, nn.BatchNorm1d(2).state_dict(), options=options)
except ValueError as error:
    print(f"loading failed: {error}")
dist.destroy_process_group()
