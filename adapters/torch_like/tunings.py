"""Settings and spellings of FullyShardedDataParallel that must change no result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import wrap as policies

from fsdp_conformance.harness import Recipe, Strategy

if TYPE_CHECKING:
    from fsdp_conformance.adapters.torch_like import TorchLikeAdapter


class Tuning(StrEnum):
    """Those that act on different parts share a name."""

    LATE_PREFETCH = "BACKWARD_POST, unlimited gathers, cast_forward_inputs and enable_wrap"
    LAMBDA_POLICY = "lambda_auto_wrap_policy, and the local state dict"
    CUSTOM_POLICY = "CustomPolicy, and a mesh in place of a group, or groups in place of a mesh"
    TRANSFORMER_POLICY = "transformer_auto_wrap_policy, and the older calls for optimizer states"


def suited(recipe: Recipe) -> list[Tuning]:
    listed = isinstance(recipe.units, tuple) and recipe.shard_root and not recipe.ignored
    alike = not (recipe.unit_groups or recipe.unit_options)
    return list(Tuning) if listed and alike and recipe.options.strategy != Strategy.NONE else []


def wrap(
    adapter: TorchLikeAdapter, model: nn.Module, recipe: Recipe, arguments: dict[str, Any]
) -> nn.Module:
    """Make the listed units and the root, whose arguments these are."""
    unit: Callable[..., nn.Module] = adapter.api.FullyShardedDataParallel
    listed = {model.get_submodule(path) for path in recipe.unit_paths()}
    classes = set(map(type, listed))
    instances = {each for each in list(model.modules())[1:] if isinstance(each, tuple(classes))}
    policy: Any
    match recipe.options.tuning:
        case Tuning.CUSTOM_POLICY:
            policy = policies.CustomPolicy(listed.__contains__)
            arguments |= _other_way_to_name_ranks(recipe, arguments.get("device_mesh"))
        case Tuning.TRANSFORMER_POLICY if listed == instances:
            policy = partial(policies.transformer_auto_wrap_policy, transformer_layer_cls=classes)
        case Tuning.LAMBDA_POLICY | Tuning.TRANSFORMER_POLICY:
            policy = partial(policies.lambda_auto_wrap_policy, lambda_fn=listed.__contains__)
        case _:
            with policies.enable_wrap(wrapper_cls=unit, **_prefetching_late(adapter, arguments)):
                for path in recipe.unit_paths():
                    model.set_submodule(path, policies.wrap(model.get_submodule(path)))
                return policies.wrap(model)
    return unit(model, auto_wrap_policy=policy, **arguments)


def _other_way_to_name_ranks(recipe: Recipe, mesh: DeviceMesh | None) -> dict[str, Any]:
    if mesh is not None:
        return {"process_group": (mesh.get_group(1), mesh.get_group(0)), "device_mesh": None}
    mesh = DeviceMesh.from_group(recipe.group, recipe.device.type)
    return {"process_group": None, "device_mesh": mesh}


def _prefetching_late(adapter: TorchLikeAdapter, arguments: dict[str, Any]) -> dict[str, Any]:
    late = adapter.lookup("BackwardPrefetch").BACKWARD_POST
    changed = {"backward_prefetch": late, "limit_all_gathers": False}
    if precision := arguments.get("mixed_precision"):
        changed["mixed_precision"] = replace(precision, cast_forward_inputs=True)
    return arguments | changed
