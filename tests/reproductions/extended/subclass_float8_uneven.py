"""32 rows in float8 on 3 ranks. FSDP2 sends what the weight gives it, and checks no size.

Shows on 3 ranks: the ranks send [352, 352, 320] bytes
"""

import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

join("sim")
config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
layer = convert_to_float8_training(nn.Linear(32, 32, bias=False, device="sim"), config=config)
state = fully_shard(layer)._get_fsdp_state()
state._lazy_init()
(sent,) = state._fsdp_param_group.fsdp_params[0].all_gather_inputs
sizes = [None] * size
dist.all_gather_object(sizes, sent.numel())
print(f"the ranks send {sizes} bytes")
dist.destroy_process_group()
