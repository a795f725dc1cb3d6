"""Two engines side by side, each in a group of its own, gather their state.

Shows on 2 ranks: the groups' first ranks got a state: [True, False]
"""

from types import SimpleNamespace

import torch.distributed as dist
from _setup import Gain, engine_for, size

group, _ = dist.new_subgroups(1)
mpu = SimpleNamespace(
    get_data_parallel_group=lambda: group,
    get_data_parallel_world_size=group.size,
    get_data_parallel_rank=group.rank,
    get_model_parallel_group=lambda: None,
    get_model_parallel_world_size=lambda: 1,
    get_model_parallel_rank=lambda: 0,
)
state = engine_for(Gain(), mpu=mpu)._zero3_consolidated_16bit_state_dict()
got = [None] * size
dist.all_gather_object(got, state is not None)
print(f"the groups' first ranks got a state: {got}")
