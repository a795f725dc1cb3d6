"""Under bf16, a forward that leaves the parameters gathered.

Shows on 2 ranks: 2048 bytes of masters, 2048 whole, and another 1024 in bf16 shards
"""

import torch
from _setup import BF16, engine_for, ones
from torch import nn

model = nn.Linear(32, 32, bias=False)
engine = engine_for(model, zero={"stage3_max_reuse_distance": 10**9}, **BF16)
x = ones(32, dtype=torch.bfloat16)
engine.backward(engine(x).sum())
engine.step()
engine(x)
held = engine.optimizer.fp32_partitioned_groups_flat[0], model.weight, model.weight.ds_tensor
masters, whole, shards = (each.untyped_storage().nbytes() for each in held)
print(f"{masters} bytes of masters, {whole} whole, and another {shards} in bf16 shards")
