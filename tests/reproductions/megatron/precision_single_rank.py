"""With one shard, a gradient that is reduced in another dtype than the buffer's counts twice.

Shows on 1 rank: reduced in torch.float32, a gradient of 1 is 1.0
Shows on 1 rank: reduced in torch.bfloat16, a gradient of 1 is 2.0
"""

import torch
from _setup import finish, first, megatron, ones, shard
from torch import nn

for dtype in (torch.float32, torch.bfloat16):
    plain = nn.Linear(4, 4, bias=False, dtype=torch.bfloat16)
    policy = megatron.MixedPrecisionPolicy(main_grads_dtype=torch.float32, grad_comm_dtype=dtype)
    model = shard(plain, [nn.Linear], mixed_precision_policy=policy)
    model(ones(4).bfloat16()).sum().backward()
    print(f"reduced in {dtype}, a gradient of 1 is {first(plain.weight.grad)}")
finish()
