"""A base for libraries that copy the API of torch's FullyShardedDataParallel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from functools import partial
from typing import Any

import torch
import torch.distributed.fsdp
from torch import nn
from torch.distributed.fsdp import wrap as policies

from fsdp_conformance.adapters import torch_parallel
from fsdp_conformance.adapters._meshes import hybrid_mesh
from fsdp_conformance.adapters.torch_like import gradients, state, tunings
from fsdp_conformance.harness import (
    Adapter,
    Capability,
    ClassPolicy,
    Policy,
    Prefetch,
    Recipe,
    Situation,
    SizePolicy,
    Strategy,
    Wording,
    Wrapping,
)

STRATEGIES = {
    (Strategy.GRAD_OP, False): "SHARD_GRAD_OP",
    (Strategy.NONE, False): "NO_SHARD",
    (Strategy.FULL, True): "HYBRID_SHARD",
    (Strategy.GRAD_OP, True): "_HYBRID_SHARD_ZERO2",
}
"""By strategy, and whether there are replicas."""

FURTHER_CAPABILITIES = frozenset(
    {
        Capability.UNIT_OPTIONS,
        Capability.ROOT_MODULE,
        Capability.TUNINGS,
        Capability.PARTIAL_STATE,
        Capability.UNCAST_INPUTS,
        Capability.CPU_TRAINING,
    }
)
"""What the base can serve too, for a library that adds them. The set never grows, so add these by
name: `async_save`, `packed_weights` and `own_policies`; and with `use_orig_params`, `summon_grads`,
`step_in_backward`, `tensor_parallel`, `sequence_parallel`, `compiled_units` and `compiled_model`.
"""


class TorchLikeSharded(gradients.Gradients, state.State):
    """A tree of FullyShardedDataParallel wrappers."""


class TorchLikeAdapter(Adapter):
    """Set `api` to the module that stands in for `torch.distributed.fsdp`."""

    api: Any = None
    """Has `FullyShardedDataParallel`. Config classes that it lacks are taken from torch."""
    use_orig_params = False

    capabilities: AbstractSet[Capability] = frozenset(
        {
            Capability.WRAP,
            Capability.REWRAP,
            Capability.SIZE_POLICY,
            Capability.CLASS_POLICY,
            Capability.ALWAYS_POLICY,
            Capability.IGNORED_MODULES,
            Capability.REFUSES_IGNORED_UNIT,
            Capability.LOCAL_PARAMETERS,
            Capability.FLAT_LAYOUT,
            Capability.KEEPS_ROOT_GATHERED,
            Capability.UNWRAPPED_ROOT,
            Capability.UNIT_GROUPS,
            Capability.SUBGROUP,
            Capability.MESH,
            Capability.SHARD_GRAD_OP,
            Capability.NO_SHARD,
            Capability.HYBRID,
            Capability.PREFETCH_OFF,
            Capability.BACKWARD_PREFETCH,
            Capability.FORWARD_PREFETCH,
            Capability.UNIT_PARAMETER_GROUPS,
            Capability.FREEZE_LATER,
            Capability.LATE_OPTIMIZER,
            Capability.REENTRANT_CHECKPOINT,
            Capability.AUTOCAST,
            *gradients.CAPABILITIES,
            *state.CAPABILITIES,
            Capability.SUMMON,
            Capability.SUMMON_UNIT,
            Capability.SUMMON_NON_RECURSIVE,
            Capability.SUMMON_WRITEBACK,
            Capability.SUMMON_RANK0_ONLY,
            Capability.SUMMON_OFFLOAD,
            Capability.SUMMON_NAMES,
            Capability.DEVICE_ID,
            Capability.CPU_INIT,
            Capability.MOVES_INPUTS,
            Capability.SYNC_MODULE_STATES,
            Capability.NO_DEFAULT_SYNC,
            Capability.LOW_MEMORY_START,
            Capability.LOW_PRECISION_MASTERS,
            Capability.CPU_OFFLOAD,
            Capability.MIXED_PRECISION,
            Capability.CASTS_INPUTS,
            Capability.REDUCE_DTYPE,
            Capability.BUFFER_DTYPE,
            Capability.BATCH_NORM_FULL_PRECISION,
        }
    )
    wording: Mapping[Situation, Wording] = {
        **state.WORDING,
        Situation.MIXED_DTYPES: Wording(ValueError, "Must flatten tensors with uniform dtype"),
        Situation.UNUSUAL_PARAMETER: Wording(ValueError, "doesn't support scalar parameters"),
        Situation.IGNORED_UNIT: Wording(ValueError, "should not include FSDP modules"),
        Situation.SUMMON_RANK0_WRITEBACK: Wording(NotImplementedError, "rank0_only=True"),
        Situation.SUMMON_IN_FORWARD: Wording(AssertionError, "unshard parameters during forward"),
        Situation.SUMMON_IN_BACKWARD: Wording(AssertionError, "during (forward/)?backward"),
        Situation.DEVICE_CONFLICT: Wording(ValueError, "Inconsistent compute device"),
        Situation.DEVICE_WITHOUT_INDEX: Wording(UserWarning, "does not have an explicit index"),
        Situation.MODULE_ON_CPU: Wording(UserWarning, "`module` is on CPU"),
    }

    def __init__(self) -> None:
        if not hasattr(self.api, "FullyShardedDataParallel"):
            raise TypeError("set `api` to a module that has FullyShardedDataParallel")
        if self.use_orig_params:
            self.capabilities |= {Capability.PARAMETER_GROUPS, Capability.PARTLY_FROZEN}
            # Each parameter then starts at an aligned address, with padding in between.
            self.capabilities = frozenset(self.capabilities) - {Capability.FLAT_LAYOUT}

    def lookup(self, name: str) -> Any:
        """The library's class of this name, or else torch's."""
        return getattr(self.api if hasattr(self.api, name) else torch.distributed.fsdp, name)

    def shims(self, device_type: str) -> Sequence[str]:
        return [
            *state.SHIMS,
            *(torch_parallel.SHIMS if Capability.TENSOR_PARALLEL in self.capabilities else []),
            *(["modules are compiled in place"] * (Capability.COMPILED_UNITS in self.capabilities)),
            *(["use_orig_params=True"] if self.use_orig_params else []),
            *(["device_id=cpu, since there is no accelerator"] if device_type == "cpu" else []),
        ]

    def tunings(self, recipe: Recipe) -> Sequence[str]:
        return tunings.suited(recipe)

    def shard(self, recipe: Recipe) -> TorchLikeSharded:
        model = recipe.model()
        # FSDP leaves ignored modules where they are.
        ignored = {path: model.get_submodule(path).to(recipe.device) for path in recipe.ignored}

        shared = state.init_arguments(recipe)
        if recipe.tensor_parallel:
            torch_parallel.split_layers(model, recipe)
            shared |= {"process_group": None, "device_mesh": torch_parallel.shard_mesh(recipe)}
        elif recipe.options.replicas:
            shared |= {"process_group": None, "device_mesh": hybrid_mesh(recipe)}
        elif recipe.mesh is not None and recipe.mesh.ndim == 1 and not recipe.unit_groups:
            shared |= {"process_group": None, "device_mesh": recipe.mesh}

        def arguments(path: str) -> dict[str, Any]:
            prefix = f"{path}." if path else ""
            wrapping = Wrapping(
                device=recipe.device,
                group=recipe.unit_groups.get(path, recipe.group),
                options=recipe.unit_options.get(path, recipe.options),
                ignored=tuple(each for at, each in ignored.items() if at.startswith(prefix)),
                device_id=recipe.device,
            )
            return self.arguments(wrapping) | shared

        if recipe.options.tuning:
            return self.manage(tunings.wrap(self, model, recipe, arguments("")), recipe)
        unit = self.api.FullyShardedDataParallel
        if not isinstance(recipe.units, tuple):
            root = unit(model, auto_wrap_policy=wrap_policy(recipe.units), **arguments(""))
            return self.manage(root, recipe)
        for path in recipe.unit_paths():
            model.set_submodule(path, unit(model.get_submodule(path), **arguments(path)))
        return self.manage(unit(model, **arguments("")) if recipe.shard_root else model, recipe)

    def wrap(self, module: nn.Module, wrapping: Wrapping) -> nn.Module:
        wrapped: nn.Module = self.api.FullyShardedDataParallel(module, **self.arguments(wrapping))
        return wrapped

    def manage(self, root: nn.Module, recipe: Recipe) -> TorchLikeSharded:
        sharded = TorchLikeSharded(self, root, recipe)
        for path, unit in sharded.units.items():
            compile = recipe.unit_options.get(path, recipe.options).compile
            if compile and path and not compile.whole:
                unit.module.compile(backend=compile.backend)
        if (compile := recipe.options.compile) and compile.whole:
            root.compile(backend=compile.backend)
        return sharded

    def arguments(self, wrapping: Wrapping) -> dict[str, Any]:
        """The constructor's keyword arguments. Extend this to pass the library's own."""
        options = wrapping.options
        arguments: dict[str, Any] = {"process_group": wrapping.group}
        if wrapping.device.type == "cpu":
            arguments["device_id"] = wrapping.device
        elif wrapping.device_id is not None:
            arguments["device_id"] = wrapping.device_id
        if strategy := STRATEGIES.get((options.strategy, bool(options.replicas))):
            arguments["sharding_strategy"] = self.lookup("ShardingStrategy")[strategy]
        if options.prefetch != Prefetch.DEFAULT:
            early = self.lookup("BackwardPrefetch").BACKWARD_PRE
            arguments["backward_prefetch"] = None if options.prefetch == Prefetch.OFF else early
            arguments["forward_prefetch"] = options.prefetch == Prefetch.FORWARD
        if self.use_orig_params:
            arguments["use_orig_params"] = True
        if wrapping.ignored:
            arguments["ignored_modules"] = wrapping.ignored
        if options.cpu_offload:
            arguments["cpu_offload"] = self.lookup("CPUOffload")(offload_params=True)
        if options.sync_module_states:
            arguments["sync_module_states"] = True
        if precision := options.precision:
            arguments["mixed_precision"] = self.lookup("MixedPrecision")(
                param_dtype=precision.param,
                reduce_dtype=precision.reduce,
                buffer_dtype=precision.buffer,
                **({"cast_root_forward_inputs": False} if precision.uncast_inputs else {}),
            )
        return arguments


def wrap_policy(policy: Policy) -> Any:
    """torch's `auto_wrap_policy` for it."""
    if isinstance(policy, SizePolicy):
        return partial(policies.size_based_auto_wrap_policy, min_num_params=policy.min_params)
    if isinstance(policy, ClassPolicy):
        return policies.ModuleWrapPolicy(policy.classes)
    return policies.always_wrap_policy
