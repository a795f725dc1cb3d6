"""Two engines side by side, each in a group of its own, gather their state.

Shows on 2 ranks: the groups' first ranks got a state: [True, False]
"""

import torch.distributed as dist
from _ranks import size
from _setup import Gain, engine_for, mpu_for

group, _ = dist.new_subgroups(1)
state = engine_for(Gain(), mpu=mpu_for(group))._zero3_consolidated_16bit_state_dict()
got = [None] * size
dist.all_gather_object(got, state is not None)
print(f"the groups' first ranks got a state: {got}")
