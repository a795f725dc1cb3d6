"""Shards are drawn on the CPU under offload, and two at a time on the device.

A shard's offset into the random stream is its first element's index, rounded up to a multiple of 4.

Shows on 4 ranks: offloaded: 2 distinct values of 8
Shows on 4 ranks: resident: 6 distinct values of 8
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

join("sim")
mesh = init_device_mesh("sim", (size,))
torch.manual_seed(0)

for name, device in (("resident", "sim"), ("offloaded", "cpu")):
    with torch.device("meta"):
        model = nn.Embedding(8, 1)
    offload = {"offload_policy": CPUOffloadPolicy()} if device == "cpu" else {}
    fully_shard(model, mesh=mesh, **offload).to_empty(device=device).reset_parameters()
    values = model.weight.detach().to("sim").full_tensor().cpu()
    print(f"{name}: {len(values.unique())} distinct values of {values.numel()}")
dist.destroy_process_group()
