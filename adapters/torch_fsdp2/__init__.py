"""torch's `fully_shard`, also known as FSDP2."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

from fsdp_conformance.adapters._meshes import hybrid_mesh
from fsdp_conformance.adapters.torch_fsdp2 import gradients, state
from fsdp_conformance.harness import (
    Adapter,
    Capability,
    ClassPolicy,
    Prefetch,
    Recipe,
    Strategy,
    Wrapping,
)


class Fsdp2Sharded(gradients.Gradients, state.State):
    """A model whose units were changed in place."""


class Fsdp2Adapter(Adapter):
    name = "torch-fsdp2"
    version = str(torch.__version__)
    deviations = Path(__file__).with_name("deviations.toml")
    wording = state.WORDING
    capabilities = frozenset(
        {
            Capability.WRAP,
            Capability.CLASS_POLICY,
            Capability.IGNORED_MODULES,
            Capability.LOCAL_PARAMETERS,
            Capability.KEEPS_ROOT_GATHERED,
            Capability.UNWRAPPED_ROOT,
            Capability.UNIT_GROUPS,
            Capability.SUBGROUP,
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
            Capability.CPU_OFFLOAD,
            Capability.MIXED_PRECISION,
            Capability.CASTS_INPUTS,
            Capability.REDUCE_DTYPE,
            Capability.AUTOCAST,
            *gradients.CAPABILITIES,
            *state.CAPABILITIES,
        }
    )

    def shims(self, device_type: str) -> Sequence[str]:
        return ["a class policy is the usual loop over modules, since the library has no policies"]

    def shard(self, recipe: Recipe) -> Fsdp2Sharded:
        model = recipe.model()
        if isinstance(recipe.units, ClassPolicy):
            classes, inner = recipe.units.classes, list(model.named_modules())[:0:-1]
            paths = [path for path, module in inner if isinstance(module, classes)]
        else:
            paths = recipe.unit_paths()
        ignored = tuple(model.get_submodule(path).to(recipe.device) for path in recipe.ignored)
        hybrid = hybrid_mesh(recipe) if recipe.options.replicas else None
        for path in [*paths, ""] if recipe.shard_root else paths:
            group = recipe.unit_groups.get(path, recipe.group)
            wrapping = Wrapping(
                device=recipe.device, group=group, options=recipe.options, ignored=ignored
            )
            _shard(model.get_submodule(path), wrapping, hybrid)
        state.materialise(model, recipe)
        if recipe.options.prefetch == Prefetch.FORWARD:
            units = [module for module in model.modules() if isinstance(module, FSDPModule)]
            for unit, following in pairwise(units):
                unit.set_modules_to_forward_prefetch([following])
        return self.manage(model, recipe)

    def wrap(self, module: nn.Module, wrapping: Wrapping) -> nn.Module:
        _shard(module, wrapping)
        return module

    def manage(self, root: nn.Module, recipe: Recipe) -> Fsdp2Sharded:
        return Fsdp2Sharded(root, recipe)


def _shard(module: nn.Module, wrapping: Wrapping, mesh: DeviceMesh | None = None) -> None:
    options = wrapping.options
    arguments: dict[str, Any] = {}
    if options.strategy == Strategy.GRAD_OP:
        arguments["reshard_after_forward"] = False
    if options.cpu_offload:
        arguments["offload_policy"] = CPUOffloadPolicy()
    if precision := options.precision:
        arguments["mp_policy"] = MixedPrecisionPolicy(precision.param, precision.reduce)
    if wrapping.ignored:
        arguments["ignored_params"] = {p for each in wrapping.ignored for p in each.parameters()}
    mesh = mesh or DeviceMesh.from_group(wrapping.group, wrapping.device.type)
    fully_shard(module, mesh=mesh, **arguments)
