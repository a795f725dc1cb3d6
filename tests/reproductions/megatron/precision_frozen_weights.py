"""A frozen parameter gets no master, although its value from before the cast is offered.

Shows on 2 ranks: module.0.weight is torch.bfloat16 and holds 1/6 as 0.166992
Shows on 2 ranks: module.1.weight is torch.float32 and holds 1/6 as 0.166667
"""

import torch
from _setup import finish, shard
from torch import nn

plain = nn.Sequential(*(nn.Linear(4, 4, bias=False, dtype=torch.bfloat16) for _ in range(2)))
plain[0].requires_grad_(False)
for weight in plain.parameters():
    nn.init.constant_(weight, 1 / 6)
    weight.get_high_precision_init_val = lambda: torch.full((4, 4), 1 / 6)
    weight.clear_high_precision_init_val = lambda: None
for name, value in shard(plain, [nn.Linear]).state_dict().items():
    print(f"{name} is {value.dtype} and holds 1/6 as {value.to_local()[0, 0].item():.6f}")
finish()
