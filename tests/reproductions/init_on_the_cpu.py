"""An embedding with a padding row is sharded on the meta device, and initialised on the CPU.

Shows on 2 ranks: the padding row is zero: False
Shows on 2 ranks: the shards are equal: True
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

join()
mesh = init_device_mesh("cpu", (size,))
torch.manual_seed(0)

with torch.device("meta"):
    model = nn.Embedding(4, 3, padding_idx=3)
fully_shard(model, mesh=mesh).to_empty(device="cpu").reset_parameters()
weight = model.weight.full_tensor()
print(f"the padding row is zero: {not weight[3].any()}")
print(f"the shards are equal: {torch.equal(*weight.chunk(2))}")
dist.destroy_process_group()
