"""In a summon, `recurse=False` leaves out the wrapped module's own parameters.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 1 rank: plain ['weight', 'bias'], summoned []
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=size)

layer = nn.Linear(4, 4)
plain = [name for name, _ in layer.named_parameters(recurse=False)]
root = FSDP(layer, device_id=torch.device("cpu"))
with FSDP.summon_full_params(root):
    print(f"plain {plain}, summoned {[name for name, _ in root.named_parameters(recurse=False)]}")
dist.destroy_process_group()
