"""state: the optimizer's state, checkpoints, and resuming from them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    OptimizerFactory,
    ParameterGroup,
    Precision,
    Strategy,
    World,
    adam,
    assert_same_tensors,
    clause,
    min_world_size,
    pairwise,
)
from fsdp_conformance.models.stateful import Counted, Factor, Frozen, Tied, Tiny
from fsdp_conformance.suites._cases import OFFLOADS, STRATEGIES, Arguments, cases
from fsdp_conformance.suites._checks import copies
from fsdp_conformance.suites._saving import (
    OPTIMIZERS,
    PRECISIONS,
    SHARDED,
    UNITS,
    WHOLE,
    Checkpoint,
    Factory,
    assert_identical,
    assert_optimizer_state,
    assert_resumes,
    each_checkpoint,
    moments,
    reseeded,
    resume,
    spare_batch,
    stranger,
    take_step,
    trained,
)

each_stateful_optimizer = cases("optimizer", **OPTIMIZERS)
each_combination = pairwise(
    optimizer=OPTIMIZERS, strategy=STRATEGIES, precision=PRECISIONS, offload=OFFLOADS
)


@clause("state.optimizer", Level.OPTIONAL, needs=[Capability.OPTIMIZER_STATE])
@each_stateful_optimizer
@cases("options", plain={}, no_shard={"strategy": Strategy.NONE}, offload={"cpu_offload": True})
def test_optimizer(fsdp_world: World, options: Arguments, optimizer: OptimizerFactory) -> None:
    """The whole optimizer state must be what a plain optimizer would hold, under the parameters'
    original names and in their shapes: every moment, the step count and the settings, the same on
    every rank."""
    trial = trained(fsdp_world, optimizer=optimizer, **options)

    state = trial.sharded.optimizer_state()

    assert_optimizer_state(trial, state)
    mine = moments(state)
    assert_same_tensors(mine, fsdp_world.gather(mine)[0], "the state differs from rank 0's")


@clause("state.resume_whole", Level.OPTIONAL, needs=WHOLE.needs)
@each_combination
def test_resume_whole(
    fsdp_world: World,
    tmp_path: Path,
    optimizer: OptimizerFactory,
    strategy: Strategy,
    precision: Precision | None,
    offload: bool,
) -> None:
    """A new, differently seeded model that loads the whole model and optimizer state must go on
    exactly as the run that never stopped."""
    options: Arguments = {"strategy": strategy, "precision": precision, "cpu_offload": offload}
    resume(fsdp_world, WHOLE, tmp_path, optimizer=optimizer, **options)


@clause("state.resume_sharded", Level.OPTIONAL, needs=SHARDED.needs)
@each_combination
def test_resume_sharded(
    fsdp_world: World,
    tmp_path: Path,
    optimizer: OptimizerFactory,
    strategy: Strategy,
    precision: Precision | None,
    offload: bool,
) -> None:
    """A new, differently seeded model that loads a sharded checkpoint of the model and its
    optimizer must go on exactly as the run that never stopped."""
    options: Arguments = {"strategy": strategy, "precision": precision, "cpu_offload": offload}
    resume(fsdp_world, SHARDED, tmp_path, optimizer=optimizer, **options)


@clause("state.resume_tied", Level.OPTIONAL)
@each_checkpoint
def test_resume_tied(fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint) -> None:
    """After loading a checkpoint, whole or sharded, tied weights must still be one parameter with
    one optimizer state."""
    resume(fsdp_world, checkpoint, tmp_path, Tied, optimizer=adam)


@clause("state.resume_frozen", Level.OPTIONAL)
@each_checkpoint
def test_resume_frozen(fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint) -> None:
    """A checkpoint, whole or sharded, must restore a frozen unit, which has no optimizer state,
    and leave it frozen."""
    resume(fsdp_world, checkpoint, tmp_path, Frozen, optimizer=adam)


@clause("state.resume_empty_shards", Level.OPTIONAL)
@min_world_size(2)
@cases("layout", unit=(Tiny, UNITS), model=(Factor, ()))
@each_checkpoint
def test_resume_empty_shards(
    fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint, layout: tuple[Factory, Sequence[str]]
) -> None:
    """A checkpoint, whole or sharded, must restore the model and its optimizer even where a rank
    holds no element of a unit, or none of the whole model."""
    model, units = layout
    resume(fsdp_world, checkpoint, tmp_path, model, units=units, optimizer=adam)


@clause("state.resume_settings", Level.OPTIONAL, needs=[Capability.UNIT_PARAMETER_GROUPS])
@each_checkpoint
def test_resume_settings(fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint) -> None:
    """A checkpoint, whole or sharded, must restore the settings of each of the optimizer's groups,
    over those that the new optimizer was built with."""
    world = fsdp_world
    world.require(*checkpoint.needs)
    groups = (ParameterGroup(("head",), {"lr": 0.07, "betas": (0.8, 0.9)}),)
    trial = trained(world, optimizer=adam, parameter_groups=groups)
    checkpoint.save(trial.sharded, tmp_path)

    def other_adam(parameters: Iterable[Any]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, lr=0.5)

    others = (ParameterGroup(("head",), {"lr": 0.25}),)
    resumed = stranger(world, optimizer=other_adam, parameter_groups=others)
    checkpoint.load(resumed, tmp_path)

    assert_resumes(world, trial, resumed)


@clause(
    "state.resume_scheduler",
    Level.OPTIONAL,
    needs=[Capability.OPTIMIZER_STATE],
    effect=Effect.LOST_STATE,
)
@each_checkpoint
def test_resume_scheduler(fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint) -> None:
    """A checkpoint, whole or sharded, must restore what a learning-rate scheduler has added to the
    groups of both optimizers, although that is no argument of theirs."""
    world = fsdp_world
    world.require(*checkpoint.needs)

    def scheduled(initial: float) -> OptimizerFactory:
        def build(parameters: Iterable[Any]) -> torch.optim.Optimizer:
            built = adam(parameters)
            for group in built.param_groups:
                group["initial_lr"] = initial
            return built

        return build

    trial = trained(world, optimizer=scheduled(0.25))
    checkpoint.save(trial.sharded, tmp_path)
    resumed = stranger(world, optimizer=scheduled(0.5))
    take_step(trial, resumed, spare_batch(trial))

    checkpoint.load(resumed, tmp_path)

    found = [group.get("initial_lr") for group in resumed.optimizer_state()["param_groups"]]
    assert set(found) == {0.25}, f"each group's initial_lr must be 0.25, but they are {found}"


@clause("state.roll_back", Level.OPTIONAL)
@each_checkpoint
def test_roll_back(fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint) -> None:
    """Loading a checkpoint, whole or sharded, into a model that has been trained must replace all
    its weights, buffers, moments and step counts."""
    world = fsdp_world
    world.require(*checkpoint.needs)
    trial = trained(world, optimizer=adam)
    checkpoint.save(trial.sharded, tmp_path)
    used = stranger(world, optimizer=adam)
    for _ in range(3):
        take_step(trial, used, spare_batch(trial))

    checkpoint.load(used, tmp_path)

    assert_resumes(world, trial, used)


@clause("state.saving_changes_nothing", Level.OPTIONAL)
@each_checkpoint
def test_saving_changes_nothing(fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint) -> None:
    """Saving a model and its optimizer, whole or sharded, between steps or between a backward and
    its step, must leave training exactly as it is without saving."""
    world = fsdp_world
    world.require(*checkpoint.needs)
    trial = world.trial(world.recipe(Counted, UNITS, optimizer=adam))
    undisturbed = world.shard(trial.recipe)

    for step in range(3):
        forward = trial.forward()
        trial.backward(forward)
        if step == 1:
            checkpoint.save(trial.sharded, tmp_path / "within")
        trial.finish_step()
        if step == 0:
            checkpoint.save(trial.sharded, tmp_path / "between")
        take_step(trial, undisturbed, forward.inputs[0][0])

    assert_identical(trial.check_state(), undisturbed.full_state(), "saving changed the training")


@clause("state.saving_before_first_step", Level.OPTIONAL)
@each_stateful_optimizer
@each_checkpoint
def test_saving_before_first_step(
    fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint, optimizer: OptimizerFactory
) -> None:
    """Reading the optimizer's state before its first step, whole or sharded, must not count as a
    step: training must then go as if it had not been read.

    The momentum optimizer has dampening, without which a step on zero gradients leaves no trace."""
    world = fsdp_world
    world.require(*checkpoint.needs)

    def damped(parameters: Iterable[Any]) -> torch.optim.Optimizer:
        built = optimizer(parameters)
        for group in built.param_groups:
            group.update({"dampening": 0.5} if "dampening" in group else {})
        return built

    trial = world.trial(world.recipe(Counted, UNITS, optimizer=damped))

    checkpoint.save(trial.sharded, tmp_path)

    trial.backward(trial.forward())
    trial.finish_step()
    trial.check_state()
    trial.train(1)


@clause("state.sharded_model_only", Level.OPTIONAL, needs=SHARDED.needs)
@cases("steps", fresh=0, trained=1)
def test_sharded_model_only(fsdp_world: World, tmp_path: Path, steps: int) -> None:
    """A sharded checkpoint of the model alone must load exactly, whether or not either model has
    run, and leave the optimizer's state as it is."""
    world = fsdp_world
    stranger(world, Tied).save_shards(tmp_path, optimizer=False)
    state = reseeded(world, Tied)().state_dict()
    trial = world.trial(world.recipe(Tied, UNITS, optimizer=adam))
    if steps:
        trial.train(steps)

    trial.sharded.load_shards(tmp_path, optimizer=False)

    assert_identical(trial.sharded.full_state(), state, "wrong state after loading")
    trial.expect(state)
    trial.train(2)


@clause("state.live_shards", Level.OPTIONAL, needs=[Capability.LIVE_SHARDS])
@pairwise(precision=PRECISIONS, offload=OFFLOADS)
def test_live_shards(fsdp_world: World, precision: Precision | None, offload: bool) -> None:
    """A sharded state dict that was read once, before the first forward, must after each step hold
    what a new one holds, also where shards are uneven."""
    recipe = fsdp_world.recipe(Counted, UNITS, precision=precision, cpu_offload=offload)
    trial = fsdp_world.trial(recipe)
    kept = trial.sharded.live_shards()
    names = set(trial.reference.masters)
    assert names <= set(kept), f"the sharded state dict lacks {sorted(names - set(kept))}"

    for _ in range(2):
        trial.train(1)
        now = copies(trial.sharded.live_shards())
        assert_same_tensors(copies(kept), now, "the kept state dict is stale")


@clause("state.load_frozen", Level.OPTIONAL, needs=[Capability.LOAD_STATE_DICT])
def test_load_frozen(fsdp_world: World) -> None:
    """Loading a plain model's state must replace frozen parameters too, and leave them frozen."""
    trial = fsdp_world.trial(fsdp_world.recipe(Frozen, UNITS))
    state = reseeded(fsdp_world, Frozen)().state_dict()

    trial.sharded.load_state_dict(copies(state))

    assert_identical(trial.sharded.full_state(), state, "wrong state after loading")
    trial.expect(state)
    trial.train(2)
