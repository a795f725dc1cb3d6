"""state: checkpoints under another division into units, another world, or a group."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

from fsdp_conformance.harness import (
    Capability,
    Level,
    World,
    adam,
    clause,
    default_loss,
    min_world_size,
    precondition,
)
from fsdp_conformance.models.stateful import Counted
from fsdp_conformance.suites._cases import cases
from fsdp_conformance.suites._saving import (
    SHARDED,
    UNITS,
    WHOLE,
    as_the_world,
    assert_goes_on,
    assert_identical,
    assert_loaded,
    assert_optimizer_state,
    assert_resumes,
    each_rewrapping,
    progress_on_rank0,
    reseeded,
    stranger,
    trained,
)

Wrappings = tuple[Sequence[str], Sequence[str]]


@clause("state.whole_other_wrapping", Level.OPTIONAL, needs=WHOLE.needs)
@each_rewrapping
def test_whole_other_wrapping(fsdp_world: World, tmp_path: Path, wrappings: Wrappings) -> None:
    """The whole model and optimizer state must load exactly under another division into units,
    also where a sub-block is a unit inside a unit, and training must go on from it."""
    world = fsdp_world
    trial = trained(world, Counted, wrappings[0], optimizer=adam)
    WHOLE.save(trial.sharded, tmp_path)
    resumed = stranger(world, Counted, wrappings[1], optimizer=adam)

    WHOLE.load(resumed, tmp_path)

    assert_resumes(world, trial, resumed, exactly=False)


@clause(
    "state.sharded_other_wrapping",
    Level.OPTIONAL,
    needs=[*SHARDED.needs, Capability.RESHARD_UNITS],
)
@each_rewrapping
def test_sharded_other_wrapping(fsdp_world: World, tmp_path: Path, wrappings: Wrappings) -> None:
    """A sharded checkpoint of the model and its optimizer must load exactly under another division
    into units, and training must go on from it."""
    world = fsdp_world
    trial = trained(world, Counted, wrappings[0], optimizer=adam)
    SHARDED.save(trial.sharded, tmp_path)
    resumed = stranger(world, Counted, wrappings[1], optimizer=adam)

    SHARDED.load(resumed, tmp_path)

    assert_resumes(world, trial, resumed, exactly=False)


@clause(
    "state.sharded_other_world",
    Level.OPTIONAL,
    needs=[*SHARDED.needs, Capability.RESHARD_WORLD, Capability.SUBGROUP],
)
@min_world_size(2)
@cases("grow", shrink=False, grow=True)
def test_sharded_other_world(fsdp_world: World, tmp_path: Path, grow: bool) -> None:
    """A sharded checkpoint of the model and its optimizer must load exactly on fewer ranks and on
    more, and training must go on from it.

    The smaller world is all ranks but the last, which meanwhile trains a model of its own. While
    it saves or loads it is torch's default group, as it would be after a restart."""
    world = fsdp_world
    part = world.subgroup([range(world.size - 1), [world.size - 1]])
    old, new = (part, world.group) if grow else (world.group, part)
    inside = world.rank < world.size - 1
    source = trained(world, optimizer=adam, group=old)
    if inside or not grow:
        with as_the_world(old):
            SHARDED.save(source.sharded, tmp_path)
    target = world.trial(world.recipe(reseeded(world), UNITS, optimizer=adam, group=new))
    progress = progress_on_rank0(world, source)

    if inside or grow:
        with as_the_world(new):
            SHARDED.load(target.sharded, tmp_path)
        assert_loaded(target, progress)

    assert_goes_on(target)


@clause(
    "state.sharded_within_group",
    Level.RECOMMENDED,
    needs=[*SHARDED.needs, Capability.SUBGROUP],
    since="0.2",
)
@min_world_size(2)
def test_sharded_within_group(fsdp_world: World, tmp_path: Path) -> None:
    """A model in a process group of its own should save a sharded checkpoint without the ranks
    outside that group."""
    world = fsdp_world
    part = world.subgroup([[0], range(1, world.size)])
    sharded = world.shard(world.recipe(Counted, UNITS, optimizer=adam, group=part))
    (x,) = Counted().batch(world.generator())
    sharded.backward(default_loss(sharded.forward(x.to(world.device))))
    sharded.step()

    if world.rank == 0:
        SHARDED.save(sharded, tmp_path)
        assert any(tmp_path.iterdir()), "nothing was written"


@clause("state.whole_other_world", Level.OPTIONAL, needs=[*WHOLE.needs, Capability.SUBGROUP])
@min_world_size(2)
def test_whole_other_world(fsdp_world: World, tmp_path: Path) -> None:
    """The whole model and optimizer state must load exactly on fewer ranks, and training must go
    on from it."""
    world = fsdp_world
    part = world.subgroup([range(world.size - 1), [world.size - 1]])
    source = trained(world, optimizer=adam)
    WHOLE.save(source.sharded, tmp_path)
    target = world.trial(world.recipe(reseeded(world), UNITS, optimizer=adam, group=part))
    progress = progress_on_rank0(world, source)

    WHOLE.load(target.sharded, tmp_path)

    assert_loaded(target, progress)
    assert_goes_on(target)


@clause("state.within_group", Level.OPTIONAL, needs=[Capability.SUBGROUP])
@min_world_size(2)
@cases(
    "capability",
    model=Capability.STATE_DICT,
    first_rank=Capability.RANK0_STATE_DICT,
    optimizer=Capability.OPTIMIZER_STATE,
)
def test_within_group(fsdp_world: World, capability: Capability) -> None:
    """Models that train side by side, each in a process group of its own, must each give their own
    model and optimizer state. A state dict for one rank goes to the group's first, or only to
    the world's rank 0."""
    world = fsdp_world
    world.require(capability)
    group = world.subgroup([range(0, world.size, 2), range(1, world.size, 2)])
    first_only = capability == Capability.RANK0_STATE_DICT
    trial = trained(world, optimizer=adam, group=group, rank0_state=first_only)
    expected = trial.check_state()
    first, second = world.gather(expected["gate"])[:2]
    precondition(not torch.equal(first, second), "the groups' weights differ")

    if capability == Capability.OPTIMIZER_STATE:
        assert_optimizer_state(trial, trial.sharded.optimizer_state())
    elif capability == Capability.STATE_DICT:
        assert_identical(trial.sharded.state_dict(), expected, "wrong state dict")
    else:
        state = trial.sharded.rank0_state_dict()
        if world.rank == 0 or (group.rank() == 0 and "gate" in state):
            assert_identical(state, expected, "wrong state dict on the group's first rank")
        else:
            assert "gate" not in state, "only the group's first rank may get parameters"
