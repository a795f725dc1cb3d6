"""Five positions are split over two ranks, and joined for a layer. Nothing is sharded.

Shows on 2 ranks with torch <2.13: forward: view size is not compatible
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

join()
mesh = init_device_mesh("cpu", (2,))
layer = parallelize_module(nn.Linear(7, 4), mesh, ColwiseParallel(input_layouts=Shard(1)))
x = distribute_tensor(torch.ones(3, 5, 7), mesh, [Shard(1)])
attempt("forward", lambda: layer(x).shape)
dist.destroy_process_group()
