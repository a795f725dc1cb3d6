"""Shards are drawn on the CPU under offload, and two at a time on the device.

A shard's offset into the random stream is its first element's index, rounded up to a multiple of 4.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 4 ranks: offloaded: 2 distinct values of 8
Shows on 4 ranks: resident: 6 distinct values of 8
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from fsdp_conformance import simulator

rank, size = int(sys.argv[1]), int(sys.argv[2])
simulator.install(simulator.build(print), device_count=size)
torch.accelerator.set_device_index(rank)
dist.init_process_group(simulator.BACKEND, f"file://{sys.argv[3]}", rank=rank, world_size=size)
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
