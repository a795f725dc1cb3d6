"""An unsharded, frozen root with `use_orig_params` is trained around, and its state is read.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 1 rank: state_dict failed: FSDP assumes 0.weight is in the state_dict
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)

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
