"""Two engines side by side, each in a group of its own, save a checkpoint each.

Shows on 2 ranks: an engine on 1 rank saves behind barriers of {2} ranks
"""

from unittest import mock

import torch.distributed as dist
from _ranks import STORE, rank
from _setup import Gain, engine_for, mpu_for

group, _ = dist.new_subgroups(1)
engine = engine_for(Gain(), mpu=mpu_for(group))
with mock.patch.object(dist, "barrier", wraps=dist.barrier) as barrier:
    engine.save_checkpoint(f"{STORE}-{rank}", "tag")
sizes = {dist.get_world_size(call.kwargs.get("group")) for call in barrier.call_args_list}
print(f"an engine on {group.size()} rank saves behind barriers of {sizes} ranks")
