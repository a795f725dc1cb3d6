"""A trained module with parameters outside its inner unit is wrapped again.

Shows on 2 ranks: use_orig_params=False: the outer weight in forward has shape (4, 4), 0 bytes
Shows on 2 ranks: use_orig_params=True: the outer weight in forward has shape (10,)
Shows on 1 rank: use_orig_params=False: state dict ['_flat_param', '1.weight', '1.bias']
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join()


def look(layer, inputs):
    # Computing with a freed weight could crash the process, so stop short of it.
    weight = layer.weight
    raise LookupError(f"shape {tuple(weight.shape)}, {weight.untyped_storage().nbytes()} bytes")


for original in (False, True):
    options = {"device_id": torch.device("cpu"), "use_orig_params": original}
    model = nn.Sequential(nn.Linear(4, 4), FSDP(nn.Linear(4, 4), **options))
    FSDP(model, **options)(torch.ones(4)).sum().backward()
    again = FSDP(model, **options)
    model[0].register_forward_pre_hook(look)
    try:
        again(torch.ones(4))
    except LookupError as seen:
        print(f"use_orig_params={original}: the outer weight in forward has {seen}")
    if size == 1:
        print(f"use_orig_params={original}: state dict {list(again.state_dict())}")
dist.destroy_process_group()
