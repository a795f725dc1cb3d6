"""Under CPU offload, the peak of backward grows by a shard for each layer.

Arguments: rank, world size, and a path for the rendezvous file.

Shows on 2 ranks: each layer adds 0.5 of its size
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffload
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_conformance import simulator

rank, size = int(sys.argv[1]), int(sys.argv[2])
simulator.install(simulator.build(print), size)  # FSDP offloads only from an accelerator.
torch.accelerator.set_device_index(rank)
dist.init_process_group(simulator.BACKEND, f"file://{sys.argv[3]}", rank=rank, world_size=size)

peaks = []
for depth in (6, 12):
    options = {"device_id": rank, "cpu_offload": CPUOffload(True)}
    layers = (FSDP(nn.Linear(128, 128, bias=False), **options) for _ in range(depth))
    loss = FSDP(nn.Sequential(*layers), **options)(torch.ones(128, device="sim")).sum()
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    loss.backward()
    peaks.append(torch.accelerator.max_memory_allocated() - before)
print(f"each layer adds {(peaks[1] - peaks[0]) / 6 / (4 * 128 * 128):.1f} of its size")
dist.barrier()
dist.destroy_process_group()
