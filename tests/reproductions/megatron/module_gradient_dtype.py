"""A bf16 parameter asks for fp32 gradients. Those of 256, 1 and -256 should add up to 1.

Shows on 2 ranks: by default: 0.0
Shows on 2 ranks: with main_grads_dtype: 1.0
"""

import torch
from _setup import finish, first, megatron, ones, shard
from torch import nn

wide = {"mixed_precision_policy": megatron.MixedPrecisionPolicy(main_grads_dtype=torch.float32)}
for name, more in {"by default": {}, "with main_grads_dtype": wide}.items():
    plain = nn.Linear(4, 4, bias=False).bfloat16()
    plain.weight.grad_dtype = torch.float32
    model = shard(plain, [nn.Linear], **more)
    for grad in (256, 1, -256):
        model(grad * ones(4).bfloat16()).sum().backward()
    print(f"{name}: {first(plain.weight.grad)}")
finish()
