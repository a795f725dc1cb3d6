"""A unit is called twice under reentrant checkpoints. Its gradient should be 2 + 4.

Shows on 2 ranks: FSDP1 in fp32: gradient 6
Shows on 2 ranks: FSDP1 in bf16: gradient 4
Shows on 2 ranks: FSDP1 with offload: gradient 4
Shows on 2 ranks: FSDP2: gradient 4, and 1 is left on the whole parameter
"""

from functools import partial

import torch
import torch.distributed as dist
from _ranks import join, rank, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffload,
    MixedPrecision,
    fully_shard,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.utils.checkpoint import checkpoint

join("sim")  # FSDP offloads only from an accelerator.


class Twice(nn.Module):
    def __init__(self, shard):
        super().__init__()
        self.inner = shard(nn.Linear(2, 1, bias=False))

    def forward(self, x):
        return sum(checkpoint(self.inner, factor * x, use_reentrant=True) for factor in (1, 2))


def gradient(shard):
    model = shard(Twice(shard))
    shards = next(model.parameters())
    model(torch.full((2,), 2.0 * rank + 1, device="sim", requires_grad=True)).sum().backward()
    return shards.grad, next(model.parameters())


settings = {
    "in fp32": {},
    "in bf16": {"mixed_precision": MixedPrecision(torch.bfloat16)},
    "with offload": {"cpu_offload": CPUOffload(True)},
}
for name, options in settings.items():
    grad, _ = gradient(partial(FSDP, device_id=rank, **options))
    print(f"FSDP1 {name}: gradient {grad.item():g}")
grad, whole = gradient(partial(fully_shard, mesh=init_device_mesh("sim", (size,))))
print(
    f"FSDP2: gradient {grad.full_tensor()[0, 0].item():g}, "
    f"and {whole.grad[0, 0].item():g} is left on the whole parameter"
)
dist.barrier()
dist.destroy_process_group()
