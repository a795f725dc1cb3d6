"""Under CPU offload, the peak of backward grows by a shard for each layer.

Shows on 2 ranks: each layer adds 0.5 of its size
"""

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import CPUOffload
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")  # FSDP offloads only from an accelerator.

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
