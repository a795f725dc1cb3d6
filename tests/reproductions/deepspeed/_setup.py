"""Joins the ranks on the simulator, which DeepSpeed takes for CUDA, and builds ZeRO-3 engines."""

import os
from types import SimpleNamespace

import torch
import torch._dynamo
import torch.distributed as dist
from _ranks import join, rank
from torch import nn

os.environ["LOCAL_RANK"] = str(rank)
join("sim", as_cuda=True)

import deepspeed  # noqa: E402 - It chooses its accelerator as it is imported.

deepspeed.get_accelerator().on_accelerator = lambda tensor: tensor.device.type == "sim"
deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)

BF16 = {"bf16": {"enabled": True}}
OFFLOAD = {part: {"device": "cpu"} for part in ("offload_param", "offload_optimizer")}


class Gain(nn.Module):
    def __init__(self, value=1.0):
        super().__init__()
        self.w = nn.Parameter(torch.full((2,), value))

    def forward(self, x):
        return self.w * x


def ones(*shape, **more):
    return torch.ones(shape or 2, device="sim", **more)


def engine_for(model, optimizer=None, zero=None, mpu=None, **config):
    """`zero` and `config` add to a config under which even a small model is sharded."""
    config |= {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 100,
            "stage3_param_persistence_threshold": 0,
            "stage3_prefetch_bucket_size": 0,
            "stage3_max_reuse_distance": 0,
            **(zero or {}),
        },
    }
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.25)
    return deepspeed.initialize(model=model, optimizer=optimizer, mpu=mpu, config=config)[0]


def mpu_for(group):
    return SimpleNamespace(
        get_data_parallel_group=lambda: group,
        get_data_parallel_world_size=group.size,
        get_data_parallel_rank=group.rank,
        get_model_parallel_group=lambda: None,
        get_model_parallel_world_size=lambda: 1,
        get_model_parallel_rank=lambda: 0,
    )


def master(weight):
    return deepspeed.utils.safe_get_full_fp32_param(weight)[0].item()
