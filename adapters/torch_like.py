"""A base for libraries that copy the API of torch's FullyShardedDataParallel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import Tensor, nn
from torch.distributed.fsdp import wrap as policies

from fsdp_conformance.harness import (
    Adapter,
    Capability,
    ClassPolicy,
    Policy,
    Recipe,
    ShardedModule,
    Situation,
    SizePolicy,
    Summon,
    Wording,
    Wrapping,
)

_WRAPPER = "_fsdp_wrapped_module"


def _original(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _WRAPPER)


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
            Capability.LOCAL_PARAMETERS,
            Capability.FLAT_LAYOUT,
            Capability.KEEPS_ROOT_GATHERED,
            Capability.STATE_DICT,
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
            Capability.META_INIT,
            Capability.CPU_OFFLOAD,
            Capability.MIXED_PRECISION,
            Capability.CASTS_INPUTS,
            Capability.REDUCE_DTYPE,
            Capability.BUFFER_DTYPE,
            Capability.BATCH_NORM_FULL_PRECISION,
        }
    )
    wording: Mapping[Situation, Wording] = {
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
            # Each parameter then starts at an aligned address, with padding in between.
            self.capabilities = frozenset(self.capabilities) - {Capability.FLAT_LAYOUT}

    def lookup(self, name: str) -> Any:
        """The library's class of this name, or else torch's."""
        return getattr(self.api if hasattr(self.api, name) else torch.distributed.fsdp, name)

    def shims(self, device_type: str) -> Sequence[str]:
        return [
            *(["use_orig_params=True"] if self.use_orig_params else []),
            *(["device_id=cpu, since there is no accelerator"] if device_type == "cpu" else []),
        ]

    def shard(self, recipe: Recipe) -> TorchLikeSharded:
        model = recipe.model()
        # FSDP leaves ignored modules where they are.
        ignored = {path: model.get_submodule(path).to(recipe.device) for path in recipe.ignored}

        def arguments(path: str) -> dict[str, Any]:
            prefix = f"{path}." if path else ""
            return self.arguments(
                Wrapping(
                    device=recipe.device,
                    group=recipe.group,
                    options=recipe.options,
                    ignored=tuple(each for at, each in ignored.items() if at.startswith(prefix)),
                    device_id=recipe.device,
                )
            )

        unit = self.api.FullyShardedDataParallel
        if not isinstance(recipe.units, tuple):
            root = unit(model, auto_wrap_policy=_policy(recipe.units), **arguments(""))
            return self.manage(root, recipe)
        for path in recipe.unit_paths():
            model.set_submodule(path, unit(model.get_submodule(path), **arguments(path)))
        return self.manage(unit(model, **arguments("")), recipe)

    def wrap(self, module: nn.Module, wrapping: Wrapping) -> nn.Module:
        wrapped: nn.Module = self.api.FullyShardedDataParallel(module, **self.arguments(wrapping))
        return wrapped

    def manage(self, root: nn.Module, recipe: Recipe) -> TorchLikeSharded:
        return TorchLikeSharded(self, root, recipe)

    def arguments(self, wrapping: Wrapping) -> dict[str, Any]:
        """The constructor's keyword arguments. Extend this to pass the library's own."""
        options = wrapping.options
        arguments: dict[str, Any] = {"process_group": wrapping.group}
        if wrapping.device.type == "cpu":
            arguments["device_id"] = wrapping.device
        elif wrapping.device_id is not None:
            arguments["device_id"] = wrapping.device_id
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
            )
        return arguments


def _policy(policy: Policy) -> Any:
    if isinstance(policy, SizePolicy):
        return partial(policies.size_based_auto_wrap_policy, min_num_params=policy.min_params)
    if isinstance(policy, ClassPolicy):
        return policies.ModuleWrapPolicy(policy.classes)
    return policies.always_wrap_policy


class TorchLikeSharded(ShardedModule):
    """A tree of FullyShardedDataParallel wrappers."""

    module: Any

    def __init__(self, adapter: TorchLikeAdapter, root: nn.Module, recipe: Recipe) -> None:
        named = [(_original(name), weight) for name, weight in root.named_parameters()]
        super().__init__(root, recipe.build_optimizer(named) if named else None)
        self.adapter = adapter
        self.fsdp = adapter.api.FullyShardedDataParallel

    @property
    def units(self) -> dict[str, Any]:
        """The wrappers, under their modules' original paths."""
        return {
            _original(path): module
            for path, module in self.module.named_modules()
            if isinstance(module, self.fsdp)
        }

    def full_state(self) -> dict[str, Tensor]:
        state = self.state_dict()
        return {name: value.detach().to("cpu", copy=True) for name, value in state.items()}

    def full_grads(self) -> dict[str, Tensor]:
        # FSDP's own way to whole gradients needs use_orig_params, and gathers and frees the
        # parameters too, which could mend a fault. So join the shards that the optimizer sees.
        local = {
            _original(name): weight.grad.detach().to("cpu", copy=True)
            for name, weight in self.module.named_parameters()
            if weight.grad is not None
        }
        grads: dict[str, Tensor] = {}
        groups: dict[dist.ProcessGroup, list[dict[str, Tensor]]] = {}
        for path, unit in self.units.items():
            if (flat := unit._flat_param) is None:
                continue
            if (group := unit.process_group) not in groups:
                groups[group] = [local] * group.size()
                dist.all_gather_object(groups[group], local, group=group)
            grads.update(self._join(f"{path}." if path else "", flat, groups[group], local))
        return grads | local

    def _join(
        self, prefix: str, flat: Any, ranks: list[dict[str, Tensor]], local: dict[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Take one unit's shards out of `local`, and yield its whole gradients."""
        shapes = {
            prefix + name: shape for name, shape in zip(flat._fqns, flat._shapes, strict=True)
        }
        sizes = [shape.numel() for shape in shapes.values()]
        if self.adapter.use_orig_params:
            stored = dict(zip(shapes, sizes, strict=True))
        else:
            stored = {f"{prefix}_flat_param": sum(sizes)}
        mine = {name: local.pop(name).flatten() for name in stored if name in local}
        for name, size in stored.items():
            if not (shards := [each[name].flatten() for each in ranks if name in each]):
                continue
            is_whole = name in mine and len(mine[name]) >= size
            whole = (mine[name] if is_whole else torch.cat(shards))[:size]
            if name in shapes:
                yield name, whole.view(shapes[name])
            else:
                for (each, shape), piece in zip(shapes.items(), whole.split(sizes), strict=True):
                    yield each, piece.view(shape)

    def close(self) -> None:
        # A flat parameter refers to its modules, and their views of it refer back through
        # autograd's C++ objects. The garbage collector cannot see that cycle.
        for unit in self.units.values():
            if (flat := unit._flat_param) is not None:
                vars(flat).clear()

    def summon(self, request: Summon) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.fsdp.summon_full_params(
            self.units[request.unit] if request.unit else self.module,
            recurse=request.recurse,
            writeback=request.writeback,
            rank0_only=request.rank0_only,
            offload_to_cpu=request.offload_to_cpu,
        )
        return context

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> list[tuple[str, Tensor]]:
        return list(self.module.named_parameters(prefix=prefix, recurse=recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> list[tuple[str, Tensor]]:
        return list(self.module.named_buffers(prefix=prefix, recurse=recurse))

    def local_parameters(self, unit: str = "") -> list[Tensor]:
        wrapper = self.units[unit]
        others = {id(weight) for weight in wrapper._ignored_params}
        for nested in wrapper.module.modules():
            if isinstance(nested, self.fsdp):
                others.update(id(weight) for weight in nested.parameters())
        return [weight for weight in wrapper.parameters() if id(weight) not in others]

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self.module.state_dict()
        return state
