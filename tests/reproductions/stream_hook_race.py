"""Gradients accumulate under an all-reduce hook that does nothing. There should be no race.

Shows on 2 ranks: without the hook: False
Shows on 2 ranks with torch <2.16: with the hook: True
Shows on 2 ranks: with record_stream: False
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import fully_shard

from fsdp_conformance import simulator

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x):
        return self.w * x


hooks = {
    "without the hook": None,
    "with the hook": lambda reduced: None,
    "with record_stream": lambda reduced: reduced.record_stream(torch.sim.current_stream()),
}
x = torch.ones(4, device="sim", requires_grad=True)
for name, hook in hooks.items():
    model = fully_shard(nn.Sequential(*(fully_shard(Gain()) for _ in range(3))))
    for unit in model if hook else ():
        unit.set_all_reduce_hook(hook)
    with simulator.check_races() as check:
        for _ in range(2):
            model(x).sum().backward()
    print(f"{name}: {bool(check.races)}")
dist.destroy_process_group()
