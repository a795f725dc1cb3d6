"""An Accelerator on `sim`, which it must be told to take for a GPU."""

import os

import torch
from _ranks import join, rank

join("sim", as_cuda=True)
os.environ["LOCAL_RANK"] = str(rank)

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin  # noqa: E402
from accelerate.state import AcceleratorState, PartialState  # noqa: E402
from torch import nn  # noqa: E402

PartialState._prepare_backend = lambda *_: ("simccl", DistributedType.MULTI_GPU)


def start(version, mixed_precision="no", by_class="Linear", **settings):
    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState()
    if by_class:
        settings["auto_wrap_policy"] = "TRANSFORMER_BASED_WRAP"
        settings["transformer_cls_names_to_wrap"] = [by_class]
    if version == 1:
        settings["use_orig_params"] = True
    plugin = FullyShardedDataParallelPlugin(fsdp_version=version, **settings)
    return Accelerator(fsdp_plugin=plugin, mixed_precision=mixed_precision)


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def step(accelerator, model, optimizer):
    accelerator.backward(model(torch.ones(2, 4, device=accelerator.device)).sum())
    optimizer.step()
    optimizer.zero_grad()
