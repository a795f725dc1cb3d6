"""Under hybrid sharding over a mesh, a sharded checkpoint does not bring Adam's moments back.

Shows on 4 ranks: FULL_SHARD, sharded restores the moments: True
Shows on 4 ranks: HYBRID_SHARD, sharded restores the moments: False
Shows on 4 ranks: HYBRID_SHARD, full restores the moments: True
"""

import torch
from _ranks import STORE
from _setup import start, step, trainable


def moments(state):
    held = [each["exp_avg"] for each in state["optimizer"].state.values()]
    return torch.cat([each.flatten().cpu() for each in held])


for strategy, mesh, kind in (
    ("FULL_SHARD", None, "sharded"),
    ("HYBRID_SHARD", (2, 2), "sharded"),
    ("HYBRID_SHARD", (2, 2), "full"),
):
    fabric = start(sharding_strategy=strategy, device_mesh=mesh, state_dict_type=kind)
    step(fabric, **(saved := trainable(fabric, torch.optim.Adam)))
    fabric.save(f"{STORE}.{strategy}.{kind}", saved)
    fabric.load(f"{STORE}.{strategy}.{kind}", resumed := trainable(fabric, torch.optim.Adam))
    same = fabric.all_reduce(torch.tensor(float(moments(saved).equal(moments(resumed)))).to("sim"))
    print(f"{strategy}, {kind} restores the moments: {bool(same == 1)}")
