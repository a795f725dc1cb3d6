"""A unit's fp32 and bf16 gradients are scaled in two ways, and then reduced in the first one's.

Shows on 2 ranks: gradients of 1 are 1.0 in fp32 and 0.5 in bf16
"""

import torch
from _setup import finish, first, megatron, ones, shard
from torch import nn


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.ones(4))
        self.b = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))

    def forward(self, x):
        return self.a * x + self.b * x


plain = Pair()
policy = megatron.MixedPrecisionPolicy(main_params_dtype=None)
shard(plain, [Pair], mixed_precision_policy=policy)(ones(4)).sum().backward()
print(f"gradients of 1 are {first(plain.a.grad)} in fp32 and {first(plain.b.grad)} in bf16")
finish()
