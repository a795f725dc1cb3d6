"""A model is compiled as a whole, with and without a checkpoint around its one block.

Shows on 2 ranks: plain, in a checkpoint: the block is compiled: True
Shows on 2 ranks: sharded: the block is compiled: True
Shows on 2 ranks: sharded, in a checkpoint: the block is compiled: False
"""

import torch
from _setup import DEVICE, finish, ones, shard
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Linear):
    def forward(self, x):
        return 0 * super().forward(x) + torch.compiler.is_compiling()


class Model(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.block, self.checkpointed = Block(2, 2, device=DEVICE), checkpointed

    def forward(self, x):
        if self.checkpointed:
            return checkpoint(self.block, x, use_reentrant=False)
        return self.block(x)


for name, model in {
    "plain, in a checkpoint": Model(True),
    "sharded": shard(Model(False), [Block]),
    "sharded, in a checkpoint": shard(Model(True), [Block]),
}.items():
    torch.compiler.reset()
    output = torch.compile(model, backend="aot_eager")(ones(2))
    print(f"{name}: the block is compiled: {bool(output.all())}")
finish()
