"""A model is compiled as a whole, and has a checkpoint around its one block.

Shows on 2 ranks: plain: the block is compiled: True
Shows on 2 ranks: FSDP1: the block is compiled: False
Shows on 2 ranks: FSDP2: the block is compiled: False
"""

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.checkpoint import checkpoint

join("sim")
DEVICE = torch.device("sim", rank)


class Block(nn.Linear):
    def forward(self, x):
        return 0 * super().forward(x) + torch.compiler.is_compiling()


class Model(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.block = wrap(Block(2, 2, device=DEVICE))

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


def fsdp1(module):
    return FullyShardedDataParallel(module, use_orig_params=True, device_id=DEVICE)


for name, wrap in {"plain": lambda module: module, "FSDP1": fsdp1, "FSDP2": fully_shard}.items():
    torch.compiler.reset()
    model = torch.compile(wrap(Model(wrap)), backend="aot_eager")
    print(f"{name}: the block is compiled: {bool(model(torch.ones(2, device=DEVICE)).all())}")
dist.destroy_process_group()
