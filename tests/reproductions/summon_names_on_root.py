"""In a summon, `recurse=False` leaves out the wrapped module's own parameters.

Shows on 1 rank: plain ['weight', 'bias'], summoned []
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()

layer = nn.Linear(4, 4)
plain = [name for name, _ in layer.named_parameters(recurse=False)]
root = FSDP(layer, device_id=torch.device("cpu"))
with FSDP.summon_full_params(root):
    print(f"plain {plain}, summoned {[name for name, _ in root.named_parameters(recurse=False)]}")
dist.destroy_process_group()
