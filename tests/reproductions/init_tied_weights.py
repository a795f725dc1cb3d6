"""Two layers share a weight on the meta device.

Shows on 2 ranks: 4 elements on the meta device, 8 once wrapped
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()

with torch.device("meta"):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
model[1].weight = model[0].weight
before = sum(each.numel() for each in model.parameters())
model = FSDP(model, device_id=torch.device("cpu"))
after = size * sum(each.numel() for each in model.parameters())
print(f"{before} elements on the meta device, {after} once wrapped")
dist.destroy_process_group()
