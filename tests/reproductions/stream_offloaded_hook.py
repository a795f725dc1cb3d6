"""A hook reads each offloaded gradient as soon as it is there. There should be no race.

Shows on 2 ranks with torch <2.13: pinned True, race True
Shows on 2 ranks: pinned False, race False
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from fsdp_conformance import simulator

join("sim")

for pinned in (True, False):
    model = fully_shard(nn.Linear(4, 4), offload_policy=CPUOffloadPolicy(pinned))
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda p: print(p.grad.to_local().sum()))
    with simulator.check_races() as check:
        model(torch.ones(4, device="sim")).sum().backward()
    print(f"pinned {pinned}, race {bool(check.races)}")
dist.destroy_process_group()
