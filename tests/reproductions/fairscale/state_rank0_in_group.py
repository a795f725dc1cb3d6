"""Each rank is the first of a group of its own, and asks for a state dict on that rank only.

Shows on 2 ranks: the groups' first ranks got [2, 0] tensors
"""

import torch.distributed as dist
from _ranks import rank, size
from _setup import fsdp
from torch import nn

groups = [dist.new_group([each]) for each in range(size)]
model = fsdp(nn.Linear(4, 4), process_group=groups[rank], state_dict_on_rank_0_only=True)
counts = [None] * size
dist.all_gather_object(counts, len(model.state_dict()))
print(f"the groups' first ranks got {counts} tensors")
