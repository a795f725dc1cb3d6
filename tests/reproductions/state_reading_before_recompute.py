"""The state dict is read between a forward in bf16 and the backward that recomputes a unit.

Shows on 2 ranks: the recomputed forward finds a weight in torch.float32, of 0 bytes
Shows on 1 rank: the recomputed forward finds a weight in torch.float32, of 24 bytes
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import (
    MixedPrecision,
)
from torch.utils.checkpoint import checkpoint

join()


class Layer(nn.Linear):
    def forward(self, x):
        if self.weight.dtype != x.dtype:  # Reading a freed weight could end the process.
            raise RuntimeError(
                f"a weight in {self.weight.dtype}, of {self.weight.untyped_storage().size()} bytes"
            )
        return super().forward(x).tanh()


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = shard(Layer(2, 2))

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


def shard(module):
    return FSDP(
        module, device_id=torch.device("cpu"), mixed_precision=MixedPrecision(torch.bfloat16)
    )


model = shard(Outer())
loss = model(torch.ones(1, 2)).sum()
model.state_dict()
try:
    loss.backward()
except RuntimeError as error:
    print(f"the recomputed forward finds {error}")
dist.barrier()
dist.destroy_process_group()
