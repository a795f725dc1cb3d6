"""clip: other orders of the norm, and torch's own functions."""

from __future__ import annotations

import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    World,
    assert_close,
    clause,
    precondition,
)
from fsdp_conformance.models import Dense, Nested
from fsdp_conformance.models.gains import TwoGains
from fsdp_conformance.models.layouts import Chain
from fsdp_conformance.suites._cases import ROOT, cases, total
from fsdp_conformance.suites._training import parameters_of


@clause("clip.any_order", Level.OPTIONAL, needs=[Capability.CLIP], since="0.2.1")
@cases("order", half=0.5, three=3.0)
def test_any_order(fsdp_world: World, order: float) -> None:
    """Clipping must take a norm of any positive order."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS))
    trial.backward(trial.forward())

    precondition(trial.clip(0.03, order) > 0.045, "the norm is well above the limit")

    trial.finish_step()
    trial.check_state()


@clause(
    "clip.fp16_gradients",
    Level.RECOMMENDED,
    needs=[Capability.CLIP, Capability.LOW_PRECISION_MASTERS],
    since="0.2.1",
)
def test_fp16_gradients(fsdp_world: World) -> None:
    """In a model that is built in fp16, the norm should not overflow merely because its square
    does."""
    world = fsdp_world
    sharded = world.shard(world.recipe(lambda: TwoGains().half(), ["b"]))
    x = torch.tensor([0, 0, 0, 0, 512], dtype=torch.float16, device=world.device)
    ranks = world.size if world.adapter.gradient_reduction == "sum" else 1
    sharded.backward(total(sharded.forward(x)) / ranks)

    norm = sharded.clip_grad_norm(1, 2.0)

    right = torch.tensor(512 * 2**0.5)
    assert_close(
        norm, right, "wrong gradient norm", 4 * torch.finfo(torch.float16).eps * float(right)
    )


@clause("clip.plain_functions", Level.OPTIONAL, needs=[*ROOT, Capability.PLAIN_CLIP], since="0.2.1")
@cases("foreach", foreach=True, for_loop=False)
@cases("order", l2=2.0, inf=math.inf)
def test_plain_functions(fsdp_world: World, order: float, foreach: bool) -> None:
    """torch's own clipping, on the root module's parameters, must scale by the norm of all
    gradients in either implementation. The norm that it returns, read as a number, must be that
    norm on every rank."""
    trial = fsdp_world.trial(fsdp_world.recipe(_wide, ["1"]))
    trial.backward(trial.forward())

    norms = [
        nn.utils.clip_grad_norm_(w, 0.01, order, foreach=foreach) for w in parameters_of(trial)
    ]

    precondition(float(norms[1]) > 0.015, "the norm is well above the limit")
    trial.finish_step()
    trial.check_state()
    trial.check(
        [torch.tensor(each.item(), dtype=each.dtype) for each in norms], "number of the norm"
    )


def _wide() -> nn.Module:
    """Up to four ranks, and eight, all hold some rows of every parameter."""
    return Chain(5, Dense(5, 8), Dense(8, 15))


@clause(
    "clip.error_if_nonfinite",
    Level.OPTIONAL,
    needs=[*ROOT, Capability.PLAIN_CLIP],
    effect=Effect.INTERFACE,
    since="0.2.1",
)
def test_error_if_nonfinite(fsdp_world: World) -> None:
    """With `error_if_nonfinite`, torch's own clipping must raise on every rank if one element of a
    gradient is infinite, and on none otherwise."""
    world = fsdp_world
    sharded = world.shard(world.recipe(TwoGains, ["b"]))

    for first in (1.0, math.inf):
        sharded.backward(total(sharded.forward(torch.tensor([first, 1, 1, 1, 1]).to(world.device))))
        with nullcontext() if first == 1 else pytest.raises(RuntimeError, match="non-finite"):
            nn.utils.clip_grad_norm_(sharded.root_module().parameters(), 1, error_if_nonfinite=True)
