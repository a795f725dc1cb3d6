"""The checkpoint helpers read an optimizer that has not stepped yet. The right weight is 0.9.

Shows on 2 ranks: fully_shard: the weight is 0.9256
Shows on 2 ranks: FSDP: the weight is 0.9256
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard

join()
mesh = init_device_mesh("cpu", (size,))

for name in ("fully_shard", "FSDP"):
    model = nn.Linear(1, 2, bias=False)
    nn.init.ones_(model.weight)
    model = (
        FSDP(model, device_id=torch.device("cpu"))
        if name == "FSDP"
        else fully_shard(model, mesh=mesh)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0)
    helpers.get_optimizer_state_dict(model, optimizer)
    model(torch.ones(1)).sum().backward()
    optimizer.step()
    print(f"{name}: the weight is {model(torch.ones(1))[0]:.4f}")
dist.destroy_process_group()
