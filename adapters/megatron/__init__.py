"""NVIDIA's Megatron-FSDP, through `fully_shard_model` and `fully_shard_optimizer`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import megatron_fsdp
import torch.distributed as dist
from torch import nn

from fsdp_conformance.adapters import torch_parallel
from fsdp_conformance.adapters._built_in import BuiltInAdapter
from fsdp_conformance.adapters.megatron import layout, precision, sharded, tunings
from fsdp_conformance.adapters.megatron.sharded import MegatronSharded
from fsdp_conformance.harness import (
    Capability,
    NotRun,
    Prefetch,
    Recipe,
    Refused,
    Situation,
    Strategy,
    Wording,
)

# "optim_grads" is not `Strategy.GRAD_OP`: it keeps whole parameters at rest too.
STRATEGIES = {Strategy.FULL: "optim_grads_params", Strategy.NONE: "no_shard"}


class MegatronAdapter(BuiltInAdapter):
    name = "megatron"
    version = megatron_fsdp.__version__
    deviations = Path(__file__).with_name("deviations.toml")
    cuda_on_sim = True
    wording: Mapping[Situation, Wording] = {
        Situation.UNSUITED_OPTIMIZER: Wording(NotImplementedError, "not have a sharding strategy"),
    }
    capabilities = frozenset(
        {
            Capability.CLASS_POLICY,
            Capability.LOCAL_PARAMETERS,
            Capability.UNWRAPPED_ROOT,
            Capability.SUBGROUP,
            Capability.MESH,
            Capability.ROOT_MODULE,
            Capability.TUNINGS,
            Capability.NO_SHARD,
            Capability.HYBRID,
            Capability.PREFETCH_OFF,
            Capability.BACKWARD_PREFETCH,
            Capability.FORWARD_PREFETCH,
            Capability.UNIT_PARAMETER_GROUPS,
            Capability.PARAMETER_GROUPS,
            Capability.PARTLY_FROZEN,
            Capability.LATE_OPTIMIZER,
            Capability.REENTRANT_CHECKPOINT,
            Capability.GRADIENT_BUFFER,
            Capability.NO_SYNC,
            Capability.NO_REPLICA_SYNC,
            Capability.SHARDED_CHECKPOINT,
            Capability.RESHARD_WORLD,
            Capability.RESHARD_UNITS,
            Capability.NO_DEFAULT_SYNC,
            Capability.META_INIT,
            Capability.LOW_MEMORY_START,
            Capability.LOW_PRECISION_MASTERS,
            Capability.MIXED_PRECISION,
            Capability.REDUCE_DTYPE,
            Capability.UNCAST_INPUTS,
            Capability.AUTOCAST,
            Capability.TENSOR_PARALLEL,
            Capability.SEQUENCE_PARALLEL,
            Capability.EXPERT_PARALLEL,
            Capability.CONTEXT_PARALLEL,
            Capability.COMPILED_UNITS,
            Capability.COMPILED_MODEL,
        }
    )

    def shims(self, device_type: str) -> Sequence[str]:
        return [
            *layout.SHIMS,
            *precision.SHIMS,
            *sharded.SHIMS,
            *torch_parallel.SHIMS,
            "the suggested communication unit is the mean unit's size, or 0 without prefetching, "
            "since the default of 1e9 elements gathers all of a small model at once",
            "buffers are moved first, since the library moves either the whole model at once or "
            "only its parameters",
            "modules are compiled in place",
            "on gloo, gradient_reduce_div_fusion is off, since it needs NCCL's PREMUL_SUM",
        ]

    def tunings(self, recipe: Recipe) -> Sequence[str]:
        return list(tunings.ARGUMENTS)

    def shard(self, recipe: Recipe) -> MegatronSharded:
        options = recipe.options
        if recipe.device.type not in ("cuda", "sim"):
            raise NotRun(f"Megatron-FSDP needs CUDA, and the device is {recipe.device.type}")
        if options.meta_init and options.strategy == Strategy.NONE:
            raise Refused("the library does not initialise an unsharded model from the meta device")
        model = recipe.model()
        torch_parallel.split_layers(model, recipe)
        torch_parallel.deal_experts(model, recipe, plain=True)
        _move_buffers(model, recipe)
        wrapper = megatron_fsdp.fully_shard_model(
            model,
            fsdp_unit_modules=layout.unit_classes(model, recipe),
            zero_dp_strategy=STRATEGIES[options.strategy],
            # Without a device, parameters go to the current one as they are sharded.
            device=recipe.device if options.strategy == Strategy.NONE else None,
            init_model_with_meta_device=options.meta_init,
            mixed_precision_policy=precision.prepare(model, options.precision),
            **layout.mesh_arguments(recipe),
            **(tunings.ARGUMENTS[options.tuning] if options.tuning else {}),
        )
        _configure(wrapper, recipe)
        if compile := options.compile:
            for module in [wrapper] if compile.whole else _units(wrapper):
                if module is not model:
                    module.compile(backend=compile.backend)
        return MegatronSharded(wrapper, recipe)


def _move_buffers(model: nn.Module, recipe: Recipe) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if not buffer.is_meta:
                setattr(module, name, buffer.to(recipe.device))


def _units(wrapper: Any) -> list[nn.Module]:
    kinds: tuple[type[nn.Module], ...] = tuple(wrapper.fsdp_unit_modules)
    return [each for each in wrapper.modules() if isinstance(each, kinds)]


def _configure(wrapper: Any, recipe: Recipe) -> None:
    """Settings of `DistributedDataParallelConfig` that `fully_shard_model` does not take."""
    if dist.get_backend(recipe.group) == "gloo":
        wrapper.ddp_config.gradient_reduce_div_fusion = False
    units = _units(wrapper)
    mean = sum(p.numel() for unit in units for p in unit.parameters()) // max(len(units), 1)
    # What the library derives from `suggested_communication_unit_size`.
    size = 0 if recipe.options.prefetch == Prefetch.OFF else max(mean, 2)
    wrapper.suggested_RS_queue_capacity = size
    wrapper.suggested_AG_prefetch_size = size // 2
