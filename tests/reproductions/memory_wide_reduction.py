"""A bf16 model that is reduced in fp32, with and without replicas. Its shards of the gradients
take the same bytes in both, and the peak of backward should grow by just those.

Shows on 4 ranks: each layer adds 1 shard of a gradient, and 3 with replicas
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

join("sim")  # The CPU has no count of allocated bytes.
hybrid = init_device_mesh("sim", (size // 2, 2), mesh_dim_names=("replicate", "shard"))


def peak(mesh, depth):
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(depth))).bfloat16()
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    loss = model(torch.ones(128, dtype=torch.bfloat16, device="sim")).sum()
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    loss.backward()
    return torch.accelerator.max_memory_allocated() - before


shards = [(peak(mesh, 12) - peak(mesh, 6)) / 6 / 128**2 for mesh in (hybrid["shard"], hybrid)]
print(f"each layer adds {shards[0]:.0f} shard of a gradient, and {shards[1]:.0f} with replicas")
dist.barrier()
dist.destroy_process_group()
