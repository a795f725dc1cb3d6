"""The suite's options as a DeepSpeed config."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from fsdp_conformance.adapters.deepspeed import tunings
from fsdp_conformance.harness import Capability, Options, Precision, Prefetch, Refused, Strategy

CAPABILITIES = (
    Capability.SHARD_GRAD_OP,
    Capability.PREFETCH_OFF,
    Capability.BACKWARD_PREFETCH,
    Capability.FORWARD_PREFETCH,
    Capability.CPU_OFFLOAD,
    Capability.MIXED_PRECISION,
    Capability.REDUCE_DTYPE,
    Capability.BUFFER_DTYPE,
    Capability.LOSS_SCALING,
    Capability.LOW_PRECISION_MASTERS,
    Capability.UNCAST_INPUTS,  # The engine casts them only under fp16's `auto_cast`.
    Capability.TUNINGS,
)
SHIMS = (
    "gradient_clipping=0, since the default clips every step",
    "zero_allow_untested_optimizer=true and zero_force_ds_cpu_optimizer=false, for torch's "
    "optimizers",
    "stage3_param_persistence_threshold=0, and under full sharding stage3_max_reuse_distance=0, "
    "since the defaults keep a small model gathered",
    "reduce_bucket_size is the size of the largest module, since the default takes 2 GB",
    "stage3_prefetch_bucket_size is 0, or that size where prefetching is asked for, which then "
    "happens in both directions, with stage3_max_live_parameters at twice that size",
    "under mixed precision grad_accum_dtype=fp32",
    "under fp16 loss_scale=1, or hysteresis=1 where the loss is scaled",
    "under CPU offload pin_memory=true",
)

_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


def build(model: nn.Module, options: Options) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,  # Required, but it only counts samples.
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": _zero(model, options),
        **_dtypes(model, options),
    }


def casts_parameters(model: nn.Module, options: Options) -> bool:
    precision = options.precision or Precision()
    return precision.param not in (None, next(model.parameters()).dtype)


def _zero(model: nn.Module, options: Options) -> dict[str, Any]:
    largest = max(sum(p.numel() for p in m.parameters(recurse=False)) for m in model.modules())
    prefetches = options.prefetch in (Prefetch.BACKWARD, Prefetch.FORWARD)
    zero: dict[str, Any] = {
        "stage": 3,
        "reduce_bucket_size": largest,
        "stage3_prefetch_bucket_size": largest if prefetches else 0,
        "stage3_param_persistence_threshold": 0,
    }
    if prefetches:
        zero["stage3_max_live_parameters"] = 2 * largest
    if options.strategy == Strategy.FULL:
        zero["stage3_max_reuse_distance"] = 0
    if options.cpu_offload:
        for part in ("offload_param", "offload_optimizer"):
            zero[part] = {"device": "cpu", "pin_memory": True}
    if options.tuning:
        zero.update(tunings.SETTINGS[options.tuning])
    return zero


def _dtypes(model: nn.Module, options: Options) -> dict[str, Any]:
    precision = options.precision or Precision()
    found = {weight.dtype for weight in model.parameters()}
    built_in = found.pop() if len(found) == 1 else torch.float32  # That leaves each as it is.
    if options.loss_scale and precision.param != torch.float16:
        raise Refused("the loss is scaled only under fp16")
    data_types: dict[str, str] = {}
    config: dict[str, Any] = {"data_types": data_types}
    if built_in != torch.float32:
        if built_in != torch.bfloat16 or precision.param not in (None, built_in):
            raise Refused("with torch's optimizers, masters are in fp32, or all is in bf16")
        in_bf16 = ("enabled", "bf16_master_weights_and_grads", "bf16_optimizer_states")
        config["bf16"] = dict.fromkeys(in_bf16, True)
    elif precision.param in (torch.float16, torch.bfloat16):
        scaling = _scaling(options.loss_scale) if precision.param == torch.float16 else {}
        config[_NAMES[precision.param]] = {"enabled": True, **scaling}
        data_types["grad_accum_dtype"] = "fp32"
    if precision.reduce:
        config["communication_data_type"] = _NAMES[precision.reduce]
    if precision.buffer:
        data_types["buffer_dtype"] = _NAMES[precision.buffer]
    return config


def _scaling(scale: float | None) -> dict[str, Any]:
    if not scale:
        return {"loss_scale": 1.0}
    power = math.log2(scale)
    if not power.is_integer():
        raise Refused("a dynamic loss scale starts from a power of two")
    return {"initial_scale_power": int(power), "hysteresis": 1}
