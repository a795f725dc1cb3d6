"""clip: clipping by the norm of all gradients."""

from __future__ import annotations

import math

import torch
from torch import nn

from fsdp_conformance.harness import (
    Capability,
    Level,
    Precision,
    Strategy,
    World,
    assert_same_tensors,
    clause,
    min_world_size,
    pairwise,
    precondition,
)
from fsdp_conformance.models import Nested
from fsdp_conformance.models.gains import TwoGains
from fsdp_conformance.models.stateful import Tied
from fsdp_conformance.suites._cases import OFFLOADS, cases, each_strategy, total
from fsdp_conformance.suites._gradients import (
    LOCAL,
    NORMS,
    PRECISIONS,
    SYNC,
    accumulate,
    first_pass,
    odd_number,
    train_clipping,
)

CLIP = Capability.CLIP
each_norm = cases("norm", **NORMS)


def norm_with(world: World, value: float, norm: float) -> float:
    """What clipping returns when one element of rank 0's gradient is `value`."""
    sharded = world.shard(world.recipe(TwoGains, ["a"]))
    x = odd_number(world)
    x[-1] = value if world.rank == 0 else 1
    sharded.backward(total(sharded.forward(x.to(world.device))))
    return float(sharded.clip_grad_norm(1.0, norm))


@clause("clip.norm_and_result", Level.OPTIONAL, needs=[CLIP])
@each_strategy
@each_norm
def test_norm_and_result(fsdp_world: World, norm: float, strategy: Strategy) -> None:
    """Clipping must return, on every rank, the norm of all whole gradients taken together, and must
    scale each of them by the same factor, so that this norm becomes the limit."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, strategy=strategy))

    train_clipping(trial, norm)


@clause("clip.options", Level.OPTIONAL, needs=[CLIP])
@pairwise(norm=NORMS, precision=PRECISIONS, offload=OFFLOADS)
def test_options(
    fsdp_world: World, norm: float, precision: Precision | None, offload: bool
) -> None:
    """The norm and the clipped gradients must be right under mixed precision and CPU offload."""
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, precision=precision, cpu_offload=offload)

    train_clipping(fsdp_world.trial(recipe), norm)


@clause("clip.below_limit", Level.OPTIONAL, needs=[CLIP])
@each_norm
def test_below_limit(fsdp_world: World, norm: float) -> None:
    """Gradients whose norm is below the limit must stay exactly as they are."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS))
    accumulate(trial, SYNC)
    before = trial.sharded.full_grads()

    precondition(trial.clip(1000.0, norm) < 1000, "the norm is below the limit")

    assert_same_tensors(trial.sharded.full_grads(), before, "clipping changed the gradients")


@clause("clip.accumulated", Level.OPTIONAL, needs=[CLIP], uses=first_pass)
@cases("first", synced=SYNC, no_sync=LOCAL)
def test_accumulated(fsdp_world: World, first: bool) -> None:
    """After several backward passes, clipping must apply to their sum."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS))

    train_clipping(trial, 2.0, first, SYNC)


@clause("clip.missing_gradients", Level.OPTIONAL, needs=[CLIP])
@each_norm
def test_missing_gradients(fsdp_world: World, norm: float) -> None:
    """A frozen unit must add nothing to the norm, and nor must a shard that is empty or only
    padding."""

    def build() -> nn.Module:
        model = Nested()
        model.inner.requires_grad_(False)
        model.head.bias = nn.Parameter(torch.rand(1))
        return model

    train_clipping(fsdp_world.trial(fsdp_world.recipe(build, Nested.UNITS)), norm)


@clause("clip.tied_parameters", Level.OPTIONAL, needs=[CLIP])
def test_tied_parameters(fsdp_world: World) -> None:
    """A tied weight must count once in the norm, and must be scaled once."""
    train_clipping(fsdp_world.trial(fsdp_world.recipe(Tied, Tied.UNITS)), 2.0)


@clause("clip.within_group", Level.OPTIONAL, needs=[CLIP, Capability.SUBGROUP])
@min_world_size(2)
@each_norm
def test_within_group(fsdp_world: World, norm: float) -> None:
    """Models in disjoint process groups must each be clipped by the norm of their own gradients."""
    world = fsdp_world
    group = world.subgroup([range(0, world.size, 2), range(1, world.size, 2)])

    train_clipping(world.trial(world.recipe(Nested, Nested.UNITS, group=group)), norm)


@clause("clip.not_finite", Level.OPTIONAL, needs=[CLIP])
@min_world_size(2)
@each_norm
def test_not_finite(fsdp_world: World, norm: float) -> None:
    """If one element of one rank's gradient is infinite, the norm must not be finite on any rank,
    so that all can skip the step together."""
    found = norm_with(fsdp_world, math.inf, norm)

    assert not math.isfinite(found), f"the norm is {found}, although a gradient is infinite"


@clause("clip.not_a_number", Level.OPTIONAL, needs=[CLIP])
@min_world_size(2)
@cases("norm", l2=2.0, l1=1.0)
def test_not_a_number(fsdp_world: World, norm: float) -> None:
    """If one element of one rank's gradient is NaN, a norm of finite order must not be finite on
    any rank.

    The infinity norm is left out, since a backend's maximum need not pass a NaN on."""
    found = norm_with(fsdp_world, math.nan, norm)

    assert not math.isfinite(found), f"the norm is {found}, although a gradient is NaN"
    assert not math.isfinite(found), f"the norm is {found}, although a gradient is NaN"


@clause("clip.no_gradients", Level.OPTIONAL, needs=[CLIP])
@each_norm
def test_no_gradients(fsdp_world: World, norm: float) -> None:
    """When no parameter has a gradient, the norm must be zero, and training must go on."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS))
    trial.train(1)

    found = float(trial.sharded.clip_grad_norm(1.0, norm))

    assert found == 0, f"the norm is {found}, although there is no gradient"
    trial.train(1)
