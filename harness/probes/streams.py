"""Make stream races show: for certain on `sim`, and through delays on a real device."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from fsdp_conformance.harness.devices.registry import device_for
from fsdp_conformance.harness.devices.sim import RaceCheck
from fsdp_conformance.harness.probes.collectives import before_collectives
from fsdp_conformance.harness.probes.structures import named_tensors
from fsdp_conformance.harness.signals import NotRun, NotRunHere
from fsdp_conformance.harness.spec.effects import Effect, with_effect

__all__ = ["RaceCheck", "expose_races"]

_DELAY_CYCLES = 10_000_000
"""Some milliseconds: far longer than a small model's kernels, or than the host takes to go on."""
_TRIES = 20
"""Half of them get no delay, and a busy host may be late for some of the others."""


@contextmanager
def expose_races(
    device: torch.device, seed: int, *, in_modules: bool = True
) -> Iterator[RaceCheck | None]:
    """On `sim`, fail if the block has a race. Elsewhere give None, and disturb its timing: at
    collectives and frees, and `in_modules`, with hooks that a compiler would trace."""
    __tracebackhide__ = True
    hardware = device_for(device)
    if not hardware.is_accelerator:
        raise NotRun(f"streams need an accelerator, and the device is {device.type}")
    if (checker := hardware.race_checker()) is None:
        if not planted_race_shows(device):
            raise NotRunHere(
                f"delays do not make a planted race show on {device.type}, so they would show none "
                "of the library's (CUDA_LAUNCH_BLOCKING has that effect)"
            )
        with delays(device, seed, in_modules):
            yield None
        return
    with checker as check:
        yield check
    if check.races:
        shown = "\n\n".join(check.races[:3])
        found = AssertionError(f"stream race, of {len(check.races)} found: {shown}")
        raise with_effect(Effect.WRONG_RESULT, found)


class _Write(nn.Module):
    def forward(self, cell: Tensor) -> None:
        cell.fill_(1)


def planted_race_shows(device: torch.device) -> bool:
    """Whether, under `delays`, a read overtakes a write on another stream that it does not wait
    for: both when the current stream is the late one, and when it is the early one."""
    hardware = device_for(device)
    current = hardware.current_stream()
    assert current is not None

    def overtakes(current_is_late: bool) -> bool:
        side = torch.Stream(device)  # Another each time, since some share the current one's queue.
        writer, reader = (current, side) if current_is_late else (side, current)
        cell, seen = torch.zeros(2, device=device)
        hardware.synchronize()
        with writer:
            _Write()(cell)
        with reader:
            seen.copy_(cell)
        hardware.synchronize()
        return bool(cell) and not seen

    with delays(device, seed=0):
        return all(any(overtakes(late) for _ in range(_TRIES)) for late in (True, False))


@contextmanager
def delays(device: torch.device, seed: int, in_modules: bool = True) -> Iterator[None]:
    """Hold the current stream up before modules, collectives and frees. Untested on a GPU.

    Only every other chance is taken, at random, so that each stream is sometimes the late one.
    """
    chance, hardware = random.Random(seed), device_for(device)
    resize = torch.UntypedStorage.resize_

    def delay(*_: object) -> None:
        if chance.random() < 0.5:
            hardware.delay(_DELAY_CYCLES)

    def delay_backward(module: nn.Module, inputs: object, output: object) -> None:
        for tensor in named_tensors(output, "").values():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(delay)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def delayed_resize(storage: torch.UntypedStorage, size: int) -> Any:
        if size == 0:
            delay()
        return resize(storage, size)

    with ExitStack() as stack:
        if in_modules:
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(delay))
            stack.enter_context(nn.modules.module.register_module_forward_hook(delay_backward))
        stack.enter_context(before_collectives(delay))
        stack.enter_context(mock.patch.object(torch.UntypedStorage, "resize_", delayed_resize))
        yield
