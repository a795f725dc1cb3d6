"""A forward raises, and the next one is used. The gradient should not be None.

Shows on 1 rank with torch <2.16: gradient None
Shows on 1 rank with torch >=2.16: backward failed: Output 0 of View is a view
"""

import contextlib

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()

model = FSDP(nn.Linear(2, 2), use_orig_params=True, device_id=torch.device("cpu"))
weight = next(model.parameters())
model(torch.ones(2)).sum().backward()
weight.grad = None
with contextlib.suppress(RuntimeError):
    model(torch.ones(3))
try:
    model(torch.ones(2)).sum().backward()
    print(f"gradient {weight.grad}")
except RuntimeError as error:
    print(f"backward failed: {error}")
dist.destroy_process_group()
