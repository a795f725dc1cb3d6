"""The fp32 masters of a model that is cast to bf16, as the library expects.

Shows on 2 ranks: a master of torch.float32 starts from 1/6 as 0.166992
"""

import torch
from _setup import finish, shard
from torch import nn

plain = nn.Linear(4, 4, bias=False)
nn.init.constant_(plain.weight, 1 / 6)
shard(plain.to(torch.bfloat16), [nn.Linear])
master = plain.weight.to_local()
print(f"a master of {master.dtype} starts from 1/6 as {master[0, 0].item():.6f}")
finish()
