"""The optimizer of a model in a sub-group reads its state over the default group.

Shows on 2 ranks: a model on 1 rank gathers over groups of [1, 2] ranks
"""

import torch
import torch.distributed as dist
from _ranks import size
from _setup import finish, optimize, shard
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

mesh = init_device_mesh("sim", (size, 1, 1), mesh_dim_names=("apart", "shard", "tensor"))
model = shard(nn.Linear(4, 4), [nn.Linear], device_mesh=mesh["shard", "tensor"])
optimizer = optimize(model, torch.optim.Adam)
sizes, gather = set(), dist.all_gather_object


def recording(values, value, group=None):
    sizes.add(dist.get_world_size(group))
    gather(values, value, group=group)


dist.all_gather_object = recording
optimizer.state_dict()
print(f"a model on 1 rank gathers over groups of {sorted(sizes)} ranks")
finish()
