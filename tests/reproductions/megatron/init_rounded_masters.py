"""The fp32 masters of a meta model start from values that were rounded to fp16.

Shows on 2 ranks: a master of torch.float32 starts from 1/6 as 0.166626
"""

import torch
from _setup import finish, shard
from torch import nn


class Sixths(nn.Linear):
    def reset_parameters(self):
        nn.init.constant_(self.weight, 1 / 6)


plain = Sixths(4, 4, bias=False, device="meta", dtype=torch.float16)
shard(plain, [Sixths], init_model_with_meta_device=True)
master = plain.weight.to_local()
print(f"a master of {master.dtype} starts from 1/6 as {master[0, 0].item():.6f}")
finish()
