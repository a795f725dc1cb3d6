"""The zero gradients of the optimizer's hidden step lie beside the gradient buffer.

Shows on 2 ranks: building plain SGD takes 1.0 more shares
"""

import torch
from _ranks import size
from _setup import finish, optimize, shard
from torch import nn

model = shard(nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))), [nn.Linear])
share = 4 * 4 * 64 * 64 / size
before = torch.cuda.memory_allocated()
torch.cuda.reset_peak_memory_stats()
optimize(model, lr=0.1)
more = (torch.cuda.max_memory_allocated() - before) / share
print(f"building plain SGD takes {more:.1f} more shares")
finish()
