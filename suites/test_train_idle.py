"""train: parameters that get no gradient, because they are frozen or unused."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fsdp_conformance.harness import (
    Capability,
    Level,
    OptimizerFactory,
    Precision,
    Profile,
    Strategy,
    World,
    adam,
    adamw,
    clause,
    min_world_size,
    momentum,
    pairwise,
    sgd,
)
from fsdp_conformance.models import Nested
from fsdp_conformance.models.flows import Routed
from fsdp_conformance.models.scales import Scales
from fsdp_conformance.suites._cases import OFFLOADS, STRATEGIES, cases, each_strategy, total
from fsdp_conformance.suites._checks import assert_dtype
from fsdp_conformance.suites._training import (
    each_part,
    evaluate,
    exact_steps,
    exact_trial,
    frozen,
    train_with,
)

FREEZE_LATER = Capability.FREEZE_LATER


@clause("train.frozen_units", Level.CORE, profile=Profile.FINE_TUNING)
@cases("optimizer", sgd=sgd, adamw=adamw)
@cases(
    "paths",
    root=["gate", "stem"],
    innermost=["inner.core"],
    around_trainable=["inner.gate", "inner.entry"],
    all_but_last=["gate", "stem", "inner"],
)
def test_frozen_units(fsdp_world: World, paths: Sequence[str], optimizer: OptimizerFactory) -> None:
    """A unit whose parameters require no gradient must stay exactly as it is, even under weight
    decay, and the rest must train, whether or not gradients have to pass through that unit."""
    recipe = fsdp_world.recipe(frozen(Nested, paths), Nested.UNITS, optimizer=optimizer)
    trial = fsdp_world.trial(recipe)

    for input_grad in (True, False, True):
        trial.backward(trial.forward(trial.batch()[0].requires_grad_(input_grad)))
        trial.finish_step()
    trial.check_state()


@clause("train.partly_frozen", Level.OPTIONAL, needs=[Capability.PARTLY_FROZEN])
@pairwise(strategy=STRATEGIES, offload=OFFLOADS, optimizer={"adamw": adamw, "sgd": sgd})
def test_partly_frozen(
    fsdp_world: World, strategy: Strategy, offload: bool, optimizer: OptimizerFactory
) -> None:
    """In a unit that has both frozen and trainable parameters, the frozen ones must stay exactly
    as they are, even under weight decay, and the others must train."""
    model = frozen(Nested, ["stem.weight", "inner.gate", "inner.core.weight", "head.bias"])
    recipe = fsdp_world.recipe(
        model, Nested.UNITS, optimizer=optimizer, strategy=strategy, cpu_offload=offload
    )
    fsdp_world.trial(recipe).train(3)


@clause("train.freeze_later", Level.OPTIONAL, needs=[FREEZE_LATER])
@each_strategy
@cases("first", trainable_first=True, frozen_first=False)
def test_freeze_later(fsdp_world: World, first: bool, strategy: Strategy) -> None:
    """A unit may be frozen and thawed between steps. It must stand still while it is frozen, and
    train with the optimizer state that it had once it is thawed."""
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, optimizer=momentum, strategy=strategy)
    trial = fsdp_world.trial(recipe)

    for trainable in (first, not first, first, not first):
        trial.set_trainable("inner", trainable)
        trial.backward(trial.forward())
        trial.finish_step()
    trial.check_state()


@clause(
    "train.thaw_in_low_precision",
    Level.OPTIONAL,
    needs=[FREEZE_LATER, Capability.MIXED_PRECISION],
    profile=Profile.IRREGULAR,
)
@each_strategy
@cases("unit", root="", inner="inner")
def test_thaw_in_low_precision(fsdp_world: World, unit: str, strategy: Strategy) -> None:
    """Under mixed precision, a unit that was frozen during the first forward and is thawed after
    it must get its gradients, in the precision of its master weights."""
    trial = exact_trial(fsdp_world, strategy=strategy, precision=Precision(param=torch.bfloat16))
    trial.set_trainable(unit, False)
    evaluate(trial)

    trial.set_trainable(unit, True)
    trial.backward(trial.forward(), loss=total)

    assert_dtype(trial.sharded.full_grads(), torch.float32, "the gradients")
    trial.finish_step()
    exact_steps(trial, 1)


@clause("train.unused_units", Level.CORE, profile=Profile.IRREGULAR)
@cases(
    "schedule",
    never_used=(adam, [(0, 2)] * 3),
    used_later=(sgd, [(1,), (0, 1, 2), (0, 1, 2)]),
    used_at_first=(sgd, [(0, 1, 2), (0, 2), (), (0, 1, 2)]),
)
def test_unused_units(
    fsdp_world: World, schedule: tuple[OptimizerFactory, Sequence[Sequence[int]]]
) -> None:
    """A unit that no rank calls in a step must get no gradient in that step, and must not keep the
    others from training.

    A gradient of zeros counts as none: with these optimizers and schedules it has no effect."""
    optimizer, routes = schedule
    trial = fsdp_world.trial(fsdp_world.recipe(Routed, Routed.UNITS, optimizer=optimizer))
    train_with(trial, "route", routes)


@clause("train.unused_parameters", Level.CORE, profile=Profile.IRREGULAR)
@each_part
def test_unused_parameters(fsdp_world: World, part: str) -> None:
    """A parameter that no rank uses in a step must get no gradient in that step, while the others
    of its unit get theirs.

    A gradient of zeros counts as none: under plain SGD it has no effect."""
    trial = exact_trial(fsdp_world)

    for names in ("a", "ab", "b", "a"):
        trial.backward(trial.forward(*trial.batch(), uses={part: names}), loss=total)
        trial.finish_step()
    trial.check_state()


@clause("train.unused_units_rest", Level.RECOMMENDED, profile=Profile.IRREGULAR)
@each_strategy
def test_unused_units_rest(fsdp_world: World, strategy: Strategy) -> None:
    """The optimizer should pass over a unit that no rank called in a step: neither momentum nor
    weight decay should move it, and its count of steps should stand still."""
    recipe = fsdp_world.recipe(Routed, Routed.UNITS, optimizer=adamw, strategy=strategy)
    train_with(fsdp_world.trial(recipe), "route", [(0, 1), (0, 2), (0, 1)])


@clause("train.unused_parameters_rest", Level.RECOMMENDED, profile=Profile.IRREGULAR)
@each_part
def test_unused_parameters_rest(fsdp_world: World, part: str) -> None:
    """The optimizer should pass over a parameter that no rank used in a step, although others of
    its unit were used: neither momentum nor weight decay should move it."""
    world = fsdp_world
    trial = world.trial(world.recipe(lambda: Scales(world.size), Scales.UNITS, optimizer=adamw))

    for names in ("ab", "a"):
        trial.backward(trial.forward(*trial.batch(), uses={part: names}), loss=total)
        trial.finish_step()
    trial.check_state()


@clause("train.used_by_some_ranks", Level.RECOMMENDED, profile=Profile.IRREGULAR)
@min_world_size(2)
@each_strategy
@each_part
def test_used_by_some_ranks(fsdp_world: World, part: str, strategy: Strategy) -> None:
    """When all ranks call a unit but use different parameters of it, each parameter should get the
    mean over all ranks, with zeros from those that did not use it."""
    trial = exact_trial(fsdp_world, strategy=strategy)

    for step in range(2):
        names = "ab"[(fsdp_world.rank + step) % 2]
        trial.backward(trial.forward(*trial.batch(), uses={part: names}), loss=total)
        trial.finish_step()
    trial.check_state()
