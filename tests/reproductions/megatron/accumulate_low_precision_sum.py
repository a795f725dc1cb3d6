"""Without sharding, the sum of earlier gradients is rounded to the dtype of the reduction.

Shows on 2 ranks: 1024 + 1 = 1024.0
"""

import torch
from _setup import finish, first, megatron, ones, shard
from torch import nn

policy = megatron.MixedPrecisionPolicy(
    main_grads_dtype=torch.float32, grad_comm_dtype=torch.bfloat16
)
plain = nn.Linear(4, 4, bias=False).bfloat16()
model = shard(plain, [nn.Linear], zero_dp_strategy="no_shard", mixed_precision_policy=policy)
for factor in (1024, 1):
    model(factor * ones(4).bfloat16()).sum().backward()
print(f"1024 + 1 = {first(plain.weight.grad)}")
finish()
