"""From a recipe to `Accelerator.prepare`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.utils import GradScalerKwargs
from torch import nn
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

from fsdp_conformance.adapters._dtensors import KEPT_APART, kept_apart
from fsdp_conformance.adapters.accelerate import process
from fsdp_conformance.adapters.torch_like import STRATEGIES
from fsdp_conformance.harness import (
    ClassPolicy,
    Options,
    Precision,
    Prefetch,
    Recipe,
    Refused,
    SizePolicy,
    Strategy,
)

_MIXED: dict[object, str] = {torch.float16: "fp16", torch.bfloat16: "bf16"}
FSDP1_BUNDLES = tuple(Precision(each, each, each) for each in (torch.float16, torch.bfloat16))


@dataclass(frozen=True)
class Prepared:
    accelerator: Any
    model: nn.Module
    optimizer: Any
    """accelerate's wrapper, or None for a model without parameters."""
    recipe: Recipe
    """It builds the optimizer inside that wrapper."""


def shims(version: int) -> Sequence[str]:
    return [
        "listed units get subclasses of their own, since accelerate names units by class",
        "dtypes other than those of mixed_precision are given as mixed_precision_policy",
        "the world always has gloo, which accelerate adds only for offload and whole checkpoints",
        "under fp16 the scaler is disabled, unless a case asks for one",
        "state dicts on every rank, and loading them, are torch's calls on the prepared model",
        "use_orig_params=True, as `accelerate config` writes it" if version == 1 else KEPT_APART,
    ]


def prepare(recipe: Recipe, version: int, accumulate: int) -> Prepared:
    """Collective."""
    process.begin(recipe.device)
    model, options = recipe.model(), recipe.options
    precision = options.precision or Precision()
    listed = recipe.units if isinstance(recipe.units, tuple) else ()
    if version == 2 and any(replace(recipe, units=()).ignores(path) for path in listed):
        raise Refused("accelerate ignores all parameters of an ignored module, a unit's too")
    if precision.param and any(p.dtype in _MIXED and p.requires_grad for p in model.parameters()):
        raise Refused("under mixed precision accelerate gives a 16-bit model fp32 masters")
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version,
        cpu_offload=options.cpu_offload,
        activation_checkpointing=options.activation_checkpointing,
        cpu_ram_efficient_loading=options.rank0_loading,
        state_dict_type="FULL_STATE_DICT" if recipe.whole_checkpoint else "SHARDED_STATE_DICT",
        ignored_modules=[model.get_submodule(at).to(recipe.device) for at in recipe.ignored]
        or None,
        **_policy(model, recipe),
        **(_fsdp1(options) if version == 1 else _fsdp2(options)),
    )
    scaling = {"init_scale": options.loss_scale} if options.loss_scale else {"enabled": False}
    if options.loss_scale and precision.param != torch.float16:
        raise Refused("accelerate scales the loss only under fp16")
    replicas, ranks = options.replicas, recipe.group.size()
    if replicas == ranks:
        raise Refused("accelerate refuses replicas of one rank each")
    layout = {"dp_replicate_size": replicas, "dp_shard_size": ranks // (replicas or 1)}
    accelerator = process.accelerator(
        fsdp_plugin=plugin,
        mixed_precision=_MIXED.get(precision.param, "no"),
        gradient_accumulation_steps=accumulate,
        parallelism_config=ParallelismConfig(**layout) if replicas else None,
        kwargs_handlers=[GradScalerKwargs(**scaling)],
    )
    if not (named := list(model.named_parameters())):
        return Prepared(accelerator, accelerator.prepare(model), None, recipe)
    factory = recipe.optimizer
    if version == 2 and recipe.ignored:
        ignored = {id(p) for path in recipe.ignored for p in model.get_submodule(path).parameters()}
        factory = kept_apart(factory, lambda weight: id(weight) in ignored)
    optimizer = replace(recipe, optimizer=factory).build_optimizer(named)
    del named
    model, wrapper = accelerator.prepare(model, optimizer)
    return Prepared(accelerator, model, wrapper, recipe.with_optimizer(optimizer))


def _policy(model: nn.Module, recipe: Recipe) -> dict[str, Any]:
    if isinstance(recipe.units, SizePolicy):
        return {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": recipe.units.min_params}
    if isinstance(recipe.units, ClassPolicy):
        names = [each.__name__ for each in recipe.units.classes]
    else:
        names = [_mark(model.get_submodule(at), n) for n, at in enumerate(recipe.unit_paths())]
    by_class = {
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "transformer_cls_names_to_wrap": names,
    }
    return by_class if names else {"auto_wrap_policy": "NO_WRAP"}


def _mark(unit: nn.Module, number: int) -> str:
    """Give it a class that no other module has, and return its name."""
    unit.__class__ = type(f"{type(unit).__name__}Unit{number}", (type(unit),), {})
    return type(unit).__name__


def _fsdp2(options: Options) -> dict[str, Any]:
    arguments: dict[str, Any] = {"reshard_after_forward": options.strategy == Strategy.FULL}
    if (asked := options.precision) and not asked.is_met_by(Precision(asked.param)):
        arguments["mixed_precision_policy"] = MixedPrecisionPolicy(asked.param, asked.reduce)
    return arguments


def _fsdp1(options: Options) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "sharding_strategy": STRATEGIES.get((options.strategy, False), "FULL_SHARD"),
        "use_orig_params": True,
        "sync_module_states": options.sync_module_states or options.rank0_loading,
        "backward_prefetch": "NO_PREFETCH" if options.prefetch == Prefetch.OFF else "BACKWARD_PRE",
        "forward_prefetch": options.prefetch == Prefetch.FORWARD,
    }
    if (asked := options.precision) and asked != Precision(asked.param, asked.param, asked.param):
        policy = MixedPrecision(asked.param, asked.reduce, asked.buffer)
        arguments["mixed_precision_policy"] = policy
    return arguments
