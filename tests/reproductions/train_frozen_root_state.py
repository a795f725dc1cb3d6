"""An unsharded, frozen root with `use_orig_params` is trained around, and its state is read.

Shows on 1 rank: state_dict failed: FSDP assumes 0.weight is in the state_dict
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()

arguments = {"use_orig_params": True, "device_id": torch.device("cpu")}
frozen = nn.Linear(4, 4).requires_grad_(False)
model = FSDP(nn.Sequential(frozen, FSDP(nn.Linear(4, 4), **arguments)), **arguments)
for input_grad in (True, False, True):
    model(torch.ones(4, requires_grad=input_grad)).sum().backward()
    try:
        print(f"input gradient {input_grad}: {list(model.state_dict())}")
    except AssertionError as error:
        print(f"state_dict failed: {error}")
        break
dist.destroy_process_group()
