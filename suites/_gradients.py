"""Options and steps that the clauses about accumulating and clipping share."""

from __future__ import annotations

import math
from contextlib import nullcontext

import torch
from torch import Tensor

from fsdp_conformance.harness import (
    Capability,
    Precision,
    Trial,
    World,
    assert_same_tensors,
    precondition,
)

PRECISIONS = {
    "fp32": None,
    "bf16": Precision(torch.bfloat16),
    "bf16+fp32": Precision(torch.bfloat16, reduce=torch.float32),
}
NORMS = {"l2": 2.0, "l1": 1.0, "inf": math.inf}

SYNC, LOCAL = True, False
"""Whether a backward reduces, or runs under `no_sync`."""


def first_pass(first: bool, **_: object) -> list[Capability]:
    """What a case uses for its parameter `first`."""
    return [] if first == SYNC else [Capability.NO_SYNC]


def accumulate(trial: Trial, *pattern: bool) -> None:
    """A forward and a backward on a new batch for each entry of `pattern`."""
    __tracebackhide__ = True
    for reduces in pattern:
        with nullcontext() if reduces else trial.no_sync():
            trial.backward(trial.forward())


def train_accumulating(trial: Trial, *pattern: bool) -> None:
    """Two steps, since the second shows what the first left behind."""
    __tracebackhide__ = True
    for _ in range(2):
        accumulate(trial, *pattern)
        trial.finish_step()
    trial.check_state()


def odd_number(world: World) -> Tensor:
    """An input for a gain: 1 on rank 0, 3 on rank 1, and so on. The mean is the world size."""
    return torch.full((5,), 2.0 * world.rank + 1)


def lopsided(world: World) -> Tensor:
    """An input for a gain: 2048 on rank 0, 2 on the last and 0 between. bf16 rounds the sum."""
    return torch.full((5,), {0: 2048.0, world.size - 1: 2.0}.get(world.rank, 0.0))


def assert_gains(trial: Trial, value: float, what: str) -> None:
    """Every element of the gradients of `TwoGains` is exactly `value`."""
    __tracebackhide__ = True
    expected = dict.fromkeys(["a.w", "b.w"], torch.full((5,), value))
    assert_same_tensors(trial.sharded.full_grads(), expected, what)


def train_clipping(trial: Trial, norm: float, *pattern: bool) -> None:
    """Two steps whose gradients are cut to a limit well below their norm."""
    __tracebackhide__ = True
    limit = {1.0: 0.5, 2.0: 0.1, math.inf: 0.02}[norm]
    for _ in range(2):
        accumulate(trial, *(pattern or [SYNC]))
        precondition(trial.clip(limit, norm) > 1.5 * limit, "the norm is well above the limit")
        trial.finish_step()
    trial.check_state()
