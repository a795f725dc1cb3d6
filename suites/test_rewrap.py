"""rewrap: putting a new root around a module that has been trained."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fsdp_conformance.harness import (
    Capability,
    Level,
    OptimizerFactory,
    Situation,
    World,
    assert_close,
    assert_same_tensors,
    clause,
)
from fsdp_conformance.models import Hollow, Nested
from fsdp_conformance.suites._cases import Arguments, cases, each_optimizer, each_option
from fsdp_conformance.suites._units import wrap_all

REWRAP = [Capability.WRAP, Capability.REWRAP]

each_depth = cases("units", siblings=("inner", "head"), nested=Hollow.UNITS)


@clause("rewrap.same_output", Level.OPTIONAL, needs=REWRAP)
@each_option
@each_depth
def test_same_output(fsdp_world: World, units: Sequence[str], options: Arguments) -> None:
    """A trained module whose parameters all lie in inner units must be accepted in a new root,
    and must then have exactly the same state and give exactly the same output."""
    world = fsdp_world
    trial = world.trial(
        world.recipe(Hollow, units, **options),
        by_hand=lambda model: wrap_all(world, model.to(world.device), units, **options),
    )
    trial.train(3)
    state, batch = trial.check_state(), trial.batch()
    with torch.no_grad():
        before = trial.forward(*batch).outputs[0]

    trial.adopt(world.manage(world.wrap(trial.model, **options), trial.recipe))

    forward = trial.forward(*batch)
    assert_close(forward.outputs[0], before, "the output under the new root")
    trial.backward(forward)
    assert_same_tensors(trial.sharded.full_state(), state, "the state under the new root")
    trial.finish_step()
    trial.train(1)


@clause("rewrap.trains_on", Level.OPTIONAL, needs=REWRAP)
@each_optimizer
@each_depth
def test_trains_on(fsdp_world: World, units: Sequence[str], optimizer: OptimizerFactory) -> None:
    """Under each new root, with a new optimizer, training must go on as it does for the plain
    model: outputs, gradients of inputs and of parameters, and weights."""
    world = fsdp_world
    trial = world.trial(
        world.recipe(Hollow, units, optimizer=optimizer),
        by_hand=lambda model: wrap_all(world, model.to(world.device), units),
    )
    trial.train(3)

    for _ in range(2):
        trial.adopt(world.manage(world.wrap(trial.model), trial.recipe))
        trial.train(2)


@clause(
    "rewrap.outer_parameters",
    Level.OPTIONAL,
    needs=REWRAP,
    earlier_levels={"0.1": Level.RECOMMENDED},
)
def test_outer_parameters(fsdp_world: World) -> None:
    """When a trained module with parameters outside its inner units is wrapped again, it must
    either train on correctly or be refused clearly.

    The refusal may come when wrapping or at the first forward.
    """
    world = fsdp_world
    trial = world.trial(
        world.recipe(Nested, Nested.UNITS),
        by_hand=lambda model: wrap_all(world, model.to(world.device), Nested.UNITS),
        watch=True,
    )
    trial.train(3)

    with world.may_refuse(Situation.REWRAP_WITH_OUTER_PARAMETERS):
        trial.adopt(world.manage(world.wrap(trial.model), trial.recipe))
        trial.backward(trial.forward())
        trial.check_state()
        trial.finish_step()
        trial.train(1)
