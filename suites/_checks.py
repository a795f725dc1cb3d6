"""Assertions about where tensors are and what a rank holds."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdp_conformance.harness import (
    Seen,
    Sharded,
    Trial,
    World,
    assert_close,
    assert_same_tensors,
    has_storage,
    precondition,
)

CPU = torch.device("cpu")


def _assert_all(found: Mapping[str, object], expected: object, what: str) -> None:
    __tracebackhide__ = True
    if wrong := [f"{name} has {value}" for name, value in found.items() if value != expected]:
        raise AssertionError(f"{what} must have {expected}, but " + ", ".join(wrong[:4]))


def assert_device(named: Mapping[str, Tensor | Seen], device: torch.device, what: str) -> None:
    __tracebackhide__ = True
    found = {name: f"device {each.device}" for name, each in named.items()}
    _assert_all(found, f"device {device}", what)


def assert_dtype(named: Mapping[str, Tensor | Seen], dtype: torch.dtype, what: str) -> None:
    __tracebackhide__ = True
    _assert_all({name: each.dtype for name, each in named.items()}, dtype, what)


def copies(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """CPU copies, which outlive whatever the library does next."""
    __tracebackhide__ = True
    for name, value in named.items():
        if not isinstance(value, Tensor) or not has_storage(value):
            raise AssertionError(f"{name} should be readable, but is freed or missing")
    return {name: value.detach().to(CPU, copy=True) for name, value in named.items()}


def weights(trial: Trial) -> dict[str, Tensor]:
    """Collective: the library's whole parameters, once they are seen to match the reference."""
    __tracebackhide__ = True
    state = trial.check_state()
    return {name: state[name] for name in trial.reference.masters}


def shards(sharded: Sharded, units: Iterable[str]) -> dict[str, Tensor]:
    """What this rank holds of `units` now, under names that suit a failure message."""
    return {
        f"tensor {index} of unit {unit!r}": tensor
        for unit in units
        for index, tensor in enumerate(sharded.local_parameters(unit))
    }


def assert_divided(world: World, sharded: Sharded, unit: str, whole: Mapping[str, Tensor]) -> None:
    """Collective: the ranks' shards of `unit` hold each value of `whole` once, and only padding
    besides. The order is free, so flat and per-parameter layouts both pass. So is the number of
    zeros, since alignment can double a unit this small: `wrap.parameters_divided` bounds them."""
    __tracebackhide__ = True
    mine = [tensor.flatten() for tensor in copies(shards(sharded, [unit])).values()]
    ranks = world.gather(torch.cat([torch.empty(0), *mine]))
    held = torch.cat(ranks)
    values = torch.cat([tensor.detach().cpu().float().flatten() for tensor in whole.values()])
    what = f"the shards of unit {unit!r}, of sizes {[len(each) for each in ranks]},"
    if held.count_nonzero() - len(values) > (world.size - 1) * len(whole):
        raise AssertionError(f"{what} hold more than its {len(values)} elements and padding")
    if world.size > 1 and max(int(each.count_nonzero()) for each in ranks) >= len(values):
        raise AssertionError(f"{what} leave all its {len(values)} elements on one rank")
    found = held[torch.isin(held, values)]
    assert_close(found.sort().values, values.sort().values, f"{what} must hold each value once")


def require_ranks_differ(world: World, named: Mapping[str, Tensor], what: str) -> None:
    """Collective: prove that each tensor differs between rank 0 and every other rank."""
    __tracebackhide__ = True
    first, *others = world.gather(copies(named))
    same = [name for other in others for name in first if torch.equal(first[name], other[name])]
    precondition(not same, f"{what} differ between ranks, and {same} do not")


@dataclass(frozen=True)
class Holdings:
    """What one rank holds at one moment. The trial's units must be listed by path."""

    world: World
    trial: Trial
    values: dict[str, Tensor]
    devices: dict[str, torch.device]
    gathered: set[str]
    allocated: int | None

    @classmethod
    def of(cls, world: World, trial: Trial) -> Holdings:
        held = shards(trial.sharded, ["", *trial.recipe.unit_paths()])
        devices = {name: each.device for name, each in (held | trial.probe.buffers()).items()}
        gathered = trial.probe.gathered()
        return cls(world, trial, copies(held), devices, gathered, world.allocated_bytes())

    def assert_shards_kept(self, units: Iterable[str], when: str) -> None:
        """The shards of `units` have the same size, dtype, device and values as then."""
        __tracebackhide__ = True
        for unit in units:
            now = shards(self.trial.sharded, [unit])
            then = {name: v for name, v in self.values.items() if name.endswith(f" {unit!r}")}
            sizes = [sum(each.numel() for each in side.values()) for side in (then, now)]
            if sizes[0] != sizes[1]:
                raise AssertionError(
                    f"{when}, unit {unit!r} must keep its shard of {sizes[0]} elements, "
                    f"but holds {sizes[1]}"
                )
            assert_same_tensors(now, then, f"{when}, a shard has changed")
            for name, tensor in now.items():
                assert_device({name: tensor}, self.devices[name], f"{when}, the shard")
                assert_dtype({name: tensor}, then[name].dtype, f"{when}, the shard")

    def assert_restored(self, when: str) -> None:
        """Every shard is as it was, buffers are where they were, and nothing more is held."""
        __tracebackhide__ = True
        self.assert_shards_kept(["", *self.trial.recipe.unit_paths()], when)
        for name, buffer in self.trial.probe.buffers().items():
            assert_device({name: buffer}, self.devices[name], f"{when}, the buffer")
        if extra := sorted(self.trial.probe.gathered() - self.gathered):
            raise AssertionError(f"{when}, the modules {extra} are still gathered")
        if self._growth() > 0:
            gc.collect()
            if (growth := self._growth()) > 0:
                raise AssertionError(f"{when}, the device holds {growth} bytes more than before")

    def _growth(self) -> int:
        return (self.world.allocated_bytes() or 0) - (self.allocated or 0)


def assert_used(trial: Trial, masters: Mapping[str, Tensor], what: str) -> None:
    """The last forward computed with exactly `masters`, rounded to the recipe's precision."""
    __tracebackhide__ = True
    precision = trial.recipe.options.precision
    dtype = (precision.param if precision else None) or torch.float32
    used = trial.probe.used_parameters()
    assert_dtype(used, dtype, f"the parameters in {what}")
    values = {name: seen.value for name, seen in used.items()}
    expected = {name: master.to(dtype) for name, master in masters.items()}
    assert_same_tensors(values, expected, f"wrong parameters in {what}")
