"""The infinity norm, where the last rank's shard is empty.

Shows on 2 ranks: the last rank raised: True
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

join()

model = fully_shard(nn.Linear(2, 1), mesh=init_device_mesh("cpu", (size,)))
model(torch.ones(2)).sum().backward()
raised = torch.zeros(1)
try:
    # The first thing that clip_grad_norm_ does, before any rank talks to another.
    torch._foreach_norm([each.grad for each in model.parameters()], torch.inf)
except RuntimeError as error:
    raised += "empty tensor" in str(error)
dist.broadcast(raised, size - 1)
print(f"the last rank raised: {bool(raised)}")
dist.barrier()
dist.destroy_process_group()
