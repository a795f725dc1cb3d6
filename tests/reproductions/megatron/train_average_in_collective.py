"""`average_in_collective` asks for the size of the experts' group, which a dense model lacks.

Shows on 2 ranks: 'NoneType' object has no attribute 'size'
Shows on 2 ranks: with an expert mesh the gradient is 1.0
"""

from _setup import finish, first, ones, printing_errors, shard
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

with printing_errors():
    shard(nn.Linear(4, 4), [nn.Linear], average_in_collective=True)

mesh = init_device_mesh("sim", (2, 1), mesh_dim_names=("shard", "tensor"))
model = shard(nn.Linear(4, 4), [nn.Linear], average_in_collective=True, expt_device_mesh=mesh)
model(ones(4)).sum().backward()
print(f"with an expert mesh the gradient is {first(model.module.weight.grad)}")
finish()
