"""torch's `fully_shard`, also known as FSDP2."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor

from fsdp_conformance.adapters._meshes import hybrid_mesh
from fsdp_conformance.adapters.torch_fsdp2 import gradients, passes, state, tunings
from fsdp_conformance.harness import (
    Adapter,
    Capability,
    ClassPolicy,
    OptimizerFactory,
    Prefetch,
    Recipe,
    Situation,
    Strategy,
    Wording,
    Wrapping,
)


class Fsdp2Sharded(gradients.Gradients, passes.Passes, state.State):
    """A model whose units were changed in place."""


class Fsdp2Adapter(Adapter):
    name = "torch-fsdp2"
    version = str(torch.__version__)
    deviations = Path(__file__).with_name("deviations.toml")
    wording: Mapping[Situation, Wording] = {
        **state.WORDING,
        Situation.MIXED_DTYPES: Wording(AssertionError, "uniform original parameter dtype"),
        Situation.TIED_ACROSS_UNITS: Wording(ValueError, "already managed by another FSDP group"),
        Situation.UNUSUAL_PARAMETER: Wording(
            (ValueError, NotImplementedError), "support (scalar|non-contiguous) parameters"
        ),
        Situation.OUTSIDE_UNIT: Wording(RuntimeError, r"got mixed torch\.Tensor and DTensor"),
        Situation.INNER_UNIT_CALLED: Wording(RuntimeError, "through the root module first"),
        Situation.COPY: Wording(AssertionError, "FSDP does not support deepcopy"),
        Situation.UNSUITED_OPTIMIZER: Wording(NotImplementedError, "not have a sharding strategy"),
    }
    capabilities = frozenset(
        {
            Capability.WRAP,
            Capability.CLASS_POLICY,
            Capability.IGNORED_MODULES,
            Capability.LOCAL_PARAMETERS,
            Capability.KEEPS_ROOT_GATHERED,
            Capability.UNWRAPPED_ROOT,
            Capability.UNIT_GROUPS,
            Capability.UNIT_OPTIONS,
            Capability.JOINED_UNITS,
            Capability.ROOT_MODULE,
            Capability.FORWARD_METHODS,
            Capability.TUNINGS,
            Capability.SUBGROUP,
            Capability.MESH,
            Capability.SHARD_GRAD_OP,
            Capability.HYBRID,
            Capability.BACKWARD_PREFETCH,
            Capability.FORWARD_PREFETCH,
            Capability.UNIT_PARAMETER_GROUPS,
            Capability.PARAMETER_GROUPS,
            Capability.PARTLY_FROZEN,
            Capability.FREEZE_LATER,
            Capability.LATE_OPTIMIZER,
            Capability.REENTRANT_CHECKPOINT,
            Capability.NO_DEFAULT_SYNC,
            Capability.MOVES_INPUTS,
            Capability.CPU_TRAINING,
            Capability.LOW_MEMORY_START,
            Capability.LOW_PRECISION_MASTERS,
            Capability.CPU_OFFLOAD,
            Capability.MIXED_PRECISION,
            Capability.CASTS_INPUTS,
            Capability.REDUCE_DTYPE,
            Capability.OUTPUT_DTYPE,
            Capability.UNCAST_INPUTS,
            Capability.AUTOCAST,
            *passes.CAPABILITIES,
            *gradients.CAPABILITIES,
            *state.CAPABILITIES,
        }
    )

    def shims(self, device_type: str) -> Sequence[str]:
        return [
            "a class policy is the usual loop over modules, since the library has no policies",
            "ignored parameters have optimizer groups of their own, since they are no DTensors",
            *state.SHIMS,
        ]

    def tunings(self, recipe: Recipe) -> Sequence[str]:
        return tunings.suited(recipe)

    def shard(self, recipe: Recipe) -> Fsdp2Sharded:
        model = recipe.model()
        if isinstance(recipe.units, ClassPolicy):
            classes, inner = recipe.units.classes, list(model.named_modules())[:0:-1]
            paths = [at for at, m in inner if isinstance(m, classes) and not recipe.ignores(at)]
        else:
            paths = recipe.unit_paths()
        ignored = {path: model.get_submodule(path).to(recipe.device) for path in recipe.ignored}
        hybrid = hybrid_mesh(recipe) if recipe.options.replicas else None
        for path in [*paths, ""] if recipe.shard_root else paths:
            prefix = f"{path}." if path else ""
            wrapping = Wrapping(
                device=recipe.device,
                group=recipe.unit_groups.get(path, recipe.group),
                options=recipe.unit_options.get(path, recipe.options),
                ignored=tuple(each for at, each in ignored.items() if at.startswith(prefix)),
            )
            if path not in recipe.joined:
                _shard(model.get_submodule(path), wrapping, hybrid)
            elif path == max(recipe.joined, key=paths.index):
                _shard([*map(model.get_submodule, recipe.joined)], wrapping, hybrid)
        state.materialise(model, recipe)
        tunings.configure(model, recipe)
        for path, _, name in (each.rpartition(".") for each in recipe.methods):
            register_fsdp_forward_method(model.get_submodule(path), name)
        if recipe.options.prefetch == Prefetch.FORWARD:
            units = [module for module in model.modules() if isinstance(module, FSDPModule)]
            for unit, following in pairwise(units):
                unit.set_modules_to_forward_prefetch([following])
        return self.manage(model, recipe)

    def wrap(self, module: nn.Module, wrapping: Wrapping) -> nn.Module:
        _shard(module, wrapping)
        return module

    def manage(self, root: nn.Module, recipe: Recipe) -> Fsdp2Sharded:
        if recipe.ignored:
            recipe = replace(recipe, optimizer=partial(_with_plain_apart, recipe.optimizer))
        return Fsdp2Sharded(root, recipe)


def _with_plain_apart(factory: OptimizerFactory, given: Iterable[Any]) -> torch.optim.Optimizer:
    """An optimizer steps a group with one operator, which takes DTensors or plain tensors."""
    listed = list(given)
    groups = listed if isinstance(listed[0], dict) else [{"params": listed}]
    return factory(
        {**group, "params": weights}
        for group in groups
        for sharded in (True, False)
        if (weights := [p for p in group["params"] if isinstance(p, DTensor) == sharded])
    )


def _shard(module: Any, wrapping: Wrapping, mesh: DeviceMesh | None = None) -> None:
    """Of a module, or a list of them."""
    options = wrapping.options
    mesh = mesh or DeviceMesh.from_group(wrapping.group, wrapping.device.type)
    arguments: dict[str, Any] = {"mesh": mesh}
    if options.strategy == Strategy.GRAD_OP:
        arguments["reshard_after_forward"] = False
    if options.cpu_offload:
        arguments["offload_policy"] = CPUOffloadPolicy()
    if precision := options.precision:
        # From torch 2.15 on, None would mean the master dtype.
        reduce = precision.reduce or (precision.param if torch.__version__ >= "2.15" else None)
        casts = not precision.uncast_inputs
        arguments["mp_policy"] = MixedPrecisionPolicy(
            precision.param, reduce, precision.output, casts
        )
    if wrapping.ignored:
        arguments["ignored_params"] = {p for each in wrapping.ignored for p in each.parameters()}
    fully_shard(module, **arguments | tunings.arguments(wrapping, mesh))
    if options.gradient_divisor:
        first = module[0] if isinstance(module, list) else module
        first.set_gradient_divide_factor(options.gradient_divisor)
