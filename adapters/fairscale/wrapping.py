"""Turning a recipe into fairscale's wrappers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from fairscale.internal.parallel import ProcessGroupName
from fairscale.nn import auto_wrap, config_auto_wrap_policy, default_auto_wrap_policy, enable_wrap
from fairscale.nn.data_parallel import FullyShardedDataParallel, auto_wrap_bn
from torch import nn

from fsdp_conformance.harness import (
    Capability,
    ClassPolicy,
    NotRun,
    Policy,
    Precision,
    Recipe,
    Refused,
    SizePolicy,
    Strategy,
    Wrapping,
)

_BUCKET_MB = 25 / 1024
"""The default of 25 would outweigh the suite's models. With this, units of a few kilobytes still
share a bucket, and larger ones are reduced by themselves."""

SETTINGS = (
    "bucket_cap_mb=25/1024, in proportion to the suite's models",
    "buffer_dtype=float32, unless buffers are to be cast",
    "flatten_parameters=False for a partly frozen unit, and for settings of single parameters",
    "auto_wrap_bn under a wrap policy with mixed precision",
)

TUNINGS: dict[str, dict[str, Any]] = {
    "no buckets, one group for gathering and reducing, and clear_autocast_cache": {
        "bucket_cap_mb": 0,
        "process_group_reduce_scatter": ProcessGroupName.default,
        "clear_autocast_cache": True,
    },
    "a root that is freed after forward, larger buckets, and division after the reduction": {
        "disable_reshard_on_root": False,
        "bucket_cap_mb": 1,
        "gradient_predivide_factor": 1.0,
    },
}
"""Arguments that must change no result. Those that act on different parts share a name."""


def shard(recipe: Recipe) -> nn.Module:
    """Wrap the model where it was built, and then move the shards to the device."""
    model = recipe.model()
    wrapping = Wrapping(device=recipe.device, group=recipe.group, options=recipe.options)
    shared: dict[str, Any] = {"flatten": Capability.PARAMETER_GROUPS not in recipe.needs()}
    if recipe.rank0_state:
        shared |= {"state_dict_on_rank_0_only": True, "state_dict_device": torch.device("cpu")}
    if isinstance(recipe.units, tuple):
        for path in recipe.unit_paths():
            own = replace(
                wrapping,
                group=recipe.unit_groups.get(path, recipe.group),
                options=recipe.unit_options.get(path, recipe.options),
            )
            model.set_submodule(path, wrap(model.get_submodule(path), own, **shared))
    else:
        _wrap_inner(model, recipe.units, wrapping, shared)
    if recipe.shard_root:
        model = wrap(model, wrapping, **shared)
    if not recipe.options.cpu_offload:
        return model.to(recipe.device)
    for buffer in model.buffers():
        buffer.data = buffer.to(recipe.device)
    return model


def wrap(module: nn.Module, wrapping: Wrapping, *, flatten: bool = True, **more: Any) -> nn.Module:
    """One unit. A flat parameter is frozen or trainable as a whole, so a mixed unit has none."""
    own = [weight for weight in module.parameters() if not hasattr(weight, "_is_sharded")]
    dtypes = {weight.dtype for weight in own}
    if dtypes - {torch.float32, torch.float16}:
        raise Refused("fairscale wraps parameters of fp32 or fp16 only")
    arguments = _arguments(wrapping)
    if dtypes == {torch.float16} and not arguments["mixed_precision"]:
        arguments |= {"compute_dtype": torch.float16, "buffer_dtype": torch.float16}
    if (
        wrapping.options.cpu_offload
    ):  # fairscale keeps them on the CPU, but does not put them there.
        for weight in own:
            weight.data = weight.data.cpu()
    arguments["flatten_parameters"] = flatten and len({each.requires_grad for each in own}) < 2
    unit = FullyShardedDataParallel(module, **arguments, **more)
    if divisor := wrapping.options.gradient_divisor:
        unit.set_gradient_divide_factors(pre=1.0, post=divisor, recursive=False)
    wrapped: nn.Module = unit
    return wrapped


def _arguments(wrapping: Wrapping) -> dict[str, Any]:
    if wrapping.device.type == "cpu":
        raise NotRun("fairscale needs CUDA's streams, and the device is cpu")
    options = wrapping.options
    precision = options.precision or Precision()
    compute = precision.param or torch.float32
    mixed = compute != torch.float32
    if precision.reduce not in (None, compute, torch.float32):
        raise Refused("fairscale reduces gradients in the dtype that it computes in, or in fp32")
    return {
        "process_group": wrapping.group,
        "compute_device": wrapping.device,
        "reshard_after_forward": options.strategy == Strategy.FULL,
        "move_params_to_cpu": options.cpu_offload,
        "mixed_precision": mixed,
        "compute_dtype": compute,
        "buffer_dtype": precision.buffer or torch.float32,
        "fp32_reduce_scatter": mixed and precision.reduce == torch.float32,
        "bucket_cap_mb": _BUCKET_MB,
        **(TUNINGS[options.tuning] if options.tuning else {}),
    }


def _wrap_inner(
    model: nn.Module, policy: Policy, wrapping: Wrapping, shared: dict[str, Any]
) -> None:
    """Have `auto_wrap` choose the units below the root."""
    rules = [_rule(policy)]
    if wrapping.options.precision:
        # This only tags each batch norm with arguments of its own, for `auto_wrap` to find.
        single = replace(wrapping, options=replace(wrapping.options, precision=None))
        auto_wrap_bn(model, fsdp_config={"wrapping": single, "flatten": False}, wrap_it=False)
        rules.append(config_auto_wrap_policy)

    def choose(**question: Any) -> bool:
        if question["module_is_root"] and not question["recurse"]:
            return False
        return any(rule(**question) for rule in rules)

    with enable_wrap(choose, wrapper_cls=_Unit, wrapping=wrapping, **shared):
        auto_wrap(model)


class _Unit:
    """`wrap` as a class, which `auto_wrap` needs for its `isinstance` checks."""

    def __new__(cls, module: nn.Module, **arguments: Any) -> Any:
        return wrap(module, **arguments)


def _rule(policy: Policy) -> Callable[..., bool]:
    if isinstance(policy, SizePolicy):
        return partial(default_auto_wrap_policy, min_num_params=policy.min_params)
    classes = policy.classes if isinstance(policy, ClassPolicy) else nn.Module
    return lambda module, recurse, **_: recurse or isinstance(module, classes)
