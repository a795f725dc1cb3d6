"""accumulate: several backward passes before one step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import nn

from fsdp_conformance.harness import (
    Capability,
    Level,
    OptimizerFactory,
    Precision,
    Profile,
    Strategy,
    World,
    clause,
    pairwise,
    world_size,
)
from fsdp_conformance.models import Nested
from fsdp_conformance.models.gains import TwoGains
from fsdp_conformance.models.stateful import Factor
from fsdp_conformance.suites._cases import (
    STRATEGIES,
    Arguments,
    cases,
    each_optimizer,
    each_strategy,
    total,
)
from fsdp_conformance.suites._gradients import (
    LOCAL,
    PRECISIONS,
    SYNC,
    accumulate,
    assert_gains,
    first_pass,
    odd_number,
    train_accumulating,
)

NO_SYNC = Capability.NO_SYNC
OFFLOAD = Capability.CPU_OFFLOAD


@clause("accumulate.sums", Level.CORE)
@cases("units", root_only=(), nested=Nested.UNITS)
@each_optimizer
def test_sums(fsdp_world: World, optimizer: OptimizerFactory, units: tuple[str, ...]) -> None:
    """The gradients of several backward passes must add up, without being divided by their number,
    and the step must use the sum."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, units, optimizer=optimizer))

    train_accumulating(trial, SYNC, SYNC, SYNC)


@clause("accumulate.single_rank", Level.CORE)
@world_size(1)
@cases("layout", nested=(Nested, Nested.UNITS), one_element=(Factor, ()))
def test_single_rank(
    fsdp_world: World, layout: tuple[Callable[[], nn.Module], tuple[str, ...]]
) -> None:
    """On a single rank, where a library may leave out its collectives, gradients must still be
    right and must add up, even those of a parameter with one element."""
    train_accumulating(fsdp_world.trial(fsdp_world.recipe(*layout)), SYNC, SYNC, SYNC)


@clause("accumulate.options", Level.OPTIONAL)
@pairwise(strategy=STRATEGIES, precision=PRECISIONS)
def test_options(fsdp_world: World, strategy: Strategy, precision: Precision | None) -> None:
    """Gradients must add up under every strategy and precision."""
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, strategy=strategy, precision=precision)

    train_accumulating(fsdp_world.trial(recipe), SYNC, SYNC)


@clause("accumulate.master_precision", Level.OPTIONAL, needs=[Capability.MIXED_PRECISION])
@world_size(2)
@each_strategy
def test_master_precision(fsdp_world: World, strategy: Strategy) -> None:
    """Reduced gradients must add up in master precision, so that a small one is not lost beside a
    large one."""
    low = Precision(torch.bfloat16)
    recipe = fsdp_world.recipe(TwoGains, ["a"], strategy=strategy, precision=low)
    trial = fsdp_world.trial(recipe)

    for factor in (1024, 1):
        trial.backward(trial.forward(factor * odd_number(fsdp_world)), loss=total)

    assert_gains(trial, 2048.0 + 2, "wrong sum of gradients")


@clause(
    "accumulate.no_sync_precision",
    Level.RECOMMENDED,
    needs=[NO_SYNC, Capability.MIXED_PRECISION, Capability.REDUCE_DTYPE],
)
@world_size(2)
def test_no_sync_precision(fsdp_world: World) -> None:
    """Gradients that wait under `no_sync` for a reduction in fp32 should add up in fp32."""
    trial = fsdp_world.trial(fsdp_world.recipe(TwoGains, ["a"], precision=PRECISIONS["bf16+fp32"]))

    with trial.no_sync():
        for factor in (1024, 1):
            trial.backward(trial.forward(factor * odd_number(fsdp_world)), loss=total)
    trial.backward(trial.forward(odd_number(fsdp_world)), loss=total)

    assert_gains(trial, 2048.0 + 2 + 2, "wrong sum of gradients")


@clause("accumulate.offload", Level.OPTIONAL, needs=[OFFLOAD])
@cases("precision", **PRECISIONS)
def test_offload(fsdp_world: World, precision: Precision | None) -> None:
    """Under CPU offload, gradients must add up without `no_sync`."""
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, precision=precision, cpu_offload=True)

    train_accumulating(fsdp_world.trial(recipe), SYNC, SYNC)


@clause("accumulate.no_sync", Level.OPTIONAL, needs=[NO_SYNC])
@pairwise(strategy=STRATEGIES, precision=PRECISIONS)
def test_no_sync(fsdp_world: World, strategy: Strategy, precision: Precision | None) -> None:
    """The first backward after `no_sync` must reduce all that was accumulated under it, once."""
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, strategy=strategy, precision=precision)

    train_accumulating(fsdp_world.trial(recipe), LOCAL, LOCAL, SYNC)


@clause("accumulate.no_sync_offload", Level.OPTIONAL, needs=[NO_SYNC, OFFLOAD])
@pairwise(strategy=STRATEGIES, precision=PRECISIONS)
def test_no_sync_offload(
    fsdp_world: World, strategy: Strategy, precision: Precision | None
) -> None:
    """Under CPU offload, what was accumulated under `no_sync` must reach the optimizer."""
    options: Arguments = {"strategy": strategy, "precision": precision, "cpu_offload": True}
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, **options)

    train_accumulating(fsdp_world.trial(recipe), LOCAL, SYNC)


@clause("accumulate.mixed", Level.OPTIONAL, needs=[NO_SYNC])
@pairwise(strategy=STRATEGIES, precision=PRECISIONS)
def test_mixed(fsdp_world: World, strategy: Strategy, precision: Precision | None) -> None:
    """Backward passes with and without `no_sync` may alternate before a step, and each must count
    once."""
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, strategy=strategy, precision=precision)

    train_accumulating(fsdp_world.trial(recipe), SYNC, LOCAL, SYNC)


@clause("accumulate.evaluation_between", Level.OPTIONAL, profile=Profile.IRREGULAR, uses=first_pass)
@cases("first", synced=SYNC, no_sync=LOCAL)
def test_evaluation_between(fsdp_world: World, first: bool) -> None:
    """A forward without gradients between two backward passes must leave their sum alone."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS))

    for _ in range(2):
        accumulate(trial, first)
        with torch.no_grad():
            trial.forward()
        accumulate(trial, SYNC)
        trial.finish_step()
    trial.check_state()


@clause(
    "accumulate.changing_parameters", Level.RECOMMENDED, profile=Profile.IRREGULAR, uses=first_pass
)
@cases("uses", more=("a", "ab"), fewer=("ab", "a"))
@cases("precision", **PRECISIONS)
@cases("first", synced=SYNC, no_sync=LOCAL)
def test_changing_parameters(
    fsdp_world: World, first: bool, precision: Precision | None, uses: tuple[str, str]
) -> None:
    """The backward passes of one step may use different parameters of a unit. Each parameter must
    get the sum over those that used it."""
    trial = fsdp_world.trial(fsdp_world.recipe(TwoGains, precision=precision))
    x = odd_number(fsdp_world)

    with nullcontext() if first else trial.no_sync():
        trial.backward(trial.forward(x, uses[0]), loss=total)
    trial.backward(trial.forward(x, uses[1]), loss=total)

    trial.finish_step()
    trial.check_state()
