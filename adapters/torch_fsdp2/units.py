"""The calls of `fully_shard`, and what comes before them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from fsdp_conformance.adapters import torch_parallel
from fsdp_conformance.adapters._meshes import hybrid_mesh
from fsdp_conformance.adapters.torch_fsdp2 import tunings
from fsdp_conformance.harness import Capability, ClassPolicy, Recipe, Refused, Strategy, Wrapping

CAPABILITIES = (
    Capability.TENSOR_PARALLEL,
    Capability.SEQUENCE_PARALLEL,
    Capability.EXPERT_PARALLEL,
    Capability.PIPELINE_PARALLEL,
    Capability.INTERLEAVED_STAGES,
    Capability.CONTEXT_PARALLEL,
    Capability.SHARD_DIMENSIONS,
    Capability.PARTIAL_RESHARD,
    Capability.COMPILED_UNITS,
    Capability.COMPILED_MODEL,
    Capability.TENSOR_SUBCLASSES,
    Capability.PACKED_WEIGHTS,
    Capability.INTEGER_WEIGHTS,
)
SHIMS = (
    *torch_parallel.SHIMS,
    "experts get the data-parallel size as their gradient divide factor",
    "on gloo, a divide factor forces sum reductions, since the default needs NCCL's PREMUL_SUM",
)


def shard_all(model: nn.Module, recipe: Recipe, **usual: Any) -> None:
    """Collective: make the recipe's units, in place. `usual` is as for `shard_one`."""
    paths, roots = _inner_paths(model, recipe), [""] * recipe.shard_root
    if recipe.pipeline:
        if recipe.options.compile:
            raise Refused("the adapter does not compile the stages of a pipeline")
        roots = torch_parallel.keep_own_stages(model, recipe)
        paths = [path for path in paths if path.startswith(tuple(f"{at}." for at in roots))]
    torch_parallel.split_layers(model, recipe)
    torch_parallel.deal_experts(model, recipe)
    dimensions = {model.get_parameter(at): each for at, each in recipe.shard_dimensions.items()}
    ignored = {path: model.get_submodule(path).to(recipe.device) for path in recipe.ignored}
    usual_mesh = _usual_mesh(recipe)
    for path in [*paths, *roots]:
        prefix, mesh = f"{path}." if path else "", usual_mesh
        options = recipe.unit_options.get(path, recipe.options)
        if path in roots:
            options = replace(options, reshard_to=None)
        elif options.compile and not options.compile.whole:
            compiled: Any = torch.compile(
                model.get_submodule(path), backend=options.compile.backend
            )
            model.set_submodule(path, compiled)
        if path in recipe.experts:
            divisor = options.gradient_divisor or recipe.group.size()
            options = replace(options, gradient_divisor=divisor)
            mesh = torch_parallel.shard_mesh(recipe, of_experts=True)
        wrapping = Wrapping(
            device=recipe.device,
            group=recipe.unit_groups.get(path, recipe.group),
            options=options,
            ignored=tuple(each for at, each in ignored.items() if at.startswith(prefix)),
        )
        if path not in recipe.joined:
            shard_one(model.get_submodule(path), wrapping, mesh, dimensions, **usual)
        elif path == max(recipe.joined, key=paths.index):
            joined = [*map(model.get_submodule, recipe.joined)]
            shard_one(joined, wrapping, mesh, dimensions, **usual)


def _inner_paths(model: nn.Module, recipe: Recipe) -> list[str]:
    if not isinstance(recipe.units, ClassPolicy):
        return recipe.unit_paths()
    classes, inner = recipe.units.classes, list(model.named_modules())[:0:-1]
    return [at for at, each in inner if isinstance(each, classes) and not recipe.ignores(at)]


def _usual_mesh(recipe: Recipe) -> DeviceMesh | None:
    if recipe.tensor_parallel or recipe.pipeline:
        return torch_parallel.shard_mesh(recipe)
    return hybrid_mesh(recipe) if recipe.options.replicas else None


def shard_one(
    module: Any,
    wrapping: Wrapping,
    mesh: DeviceMesh | None = None,
    dimensions: Mapping[nn.Parameter, int] | None = None,
    **usual: Any,
) -> None:
    """Of a module, or a list of them. `usual` are arguments that the request may override."""
    options = wrapping.options
    mesh = mesh or DeviceMesh.from_group(wrapping.group, wrapping.device.type)
    arguments: dict[str, Any] = {"mesh": mesh, **usual}
    if options.strategy == Strategy.GRAD_OP:
        arguments["reshard_after_forward"] = False
    if options.reshard_to:
        arguments["reshard_after_forward"] = options.reshard_to
    if dimensions:
        arguments["shard_placement_fn"] = lambda weight: Shard(dimensions.get(weight, 0))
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
        if dist.get_backend(wrapping.group) == "gloo" and mesh.shape[-1] > 1:
            first.set_force_sum_reduction_for_comms(True)
