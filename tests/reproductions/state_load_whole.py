"""A whole state is loaded with a key missing, and after a forward without gradients.

Shows on 2 ranks: without the bias: missing keys []
Shows on 2 ranks: after a forward: Error(s) in loading state_dict
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

join()
mesh = init_device_mesh("cpu", (size,))
options = helpers.StateDictOptions(full_state_dict=True, strict=True)

model = fully_shard(nn.Linear(2, 2), mesh=mesh)
result = helpers.set_model_state_dict(model, {"weight": torch.ones(2, 2)}, options=options)
print(f"without the bias: missing keys {result.missing_keys}")

with torch.no_grad():
    model(torch.ones(2))
try:
    helpers.set_model_state_dict(model, nn.Linear(2, 2).state_dict(), options=options)
except RuntimeError as error:
    print(f"after a forward: {error}")
dist.destroy_process_group()
