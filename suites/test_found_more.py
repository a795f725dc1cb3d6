"""More clauses, each the general form of a fault that a generated scenario found."""

from __future__ import annotations

from pathlib import Path

from fsdp_conformance.harness import Capability, Level, World, clause, min_world_size, world_size
from fsdp_conformance.models.dense import Nested
from fsdp_conformance.suites._cases import cases
from fsdp_conformance.suites._saving import SHARDED
from fsdp_conformance.suites.scenarios import (
    Accumulate,
    Backward,
    Evaluate,
    Forward,
    Freeze,
    Load,
    Node,
    Save,
    Scenario,
    Step,
    play,
)

UNIT = Node(unit=True)
TRAIN = (Accumulate(), Step(), Accumulate(), Step())


@clause("precision.frozen_weights", Level.RECOMMENDED, needs=[Capability.MIXED_PRECISION])
def test_frozen_weights(fsdp_world: World) -> None:
    """Under mixed precision, a frozen parameter should keep its values and dtype in the state."""
    model = Node(children=(Node(unit=True, frozen=True), UNIT))
    play(Scenario(model=model, precision="bf16", steps=TRAIN), fsdp_world)


@clause("precision.single_rank", Level.OPTIONAL, needs=[Capability.MIXED_PRECISION])
@world_size(1)
def test_single_rank(fsdp_world: World) -> None:
    """Under mixed precision, gradients must also be right where one shard holds everything."""
    play(Scenario(model=Node(children=(UNIT,)), precision="bf16", steps=TRAIN), fsdp_world)


@clause("state.load_shards_after_evaluation", Level.OPTIONAL, needs=SHARDED.needs)
def test_load_shards_after_evaluation(fsdp_world: World, tmp_path: Path) -> None:
    """A sharded checkpoint that is loaded just after a forward without gradients must take effect
    in the next forward."""
    steps = (*TRAIN, Save("sharded"), *TRAIN, Evaluate(), Load(), *TRAIN)
    play(Scenario(model=Node(children=(UNIT,)), steps=steps), fsdp_world, tmp_path)


@clause(
    "summon.inner_first_frees", Level.RECOMMENDED, needs=[Capability.SUMMON, Capability.SUMMON_UNIT]
)
@min_world_size(2)
def test_inner_first_frees(fsdp_world: World) -> None:
    """An inner unit that is summoned before the root has ever run should still be freed after its
    forward."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, ["head"]), watch=True)
    with fsdp_world.summon(trial.sharded, unit="head"):
        pass

    done = trial.forward()

    assert "head" not in trial.probe.gathered(), "after forward, the unit is still gathered"
    trial.backward(done)


@clause("train.evaluation_before_recompute", Level.RECOMMENDED)
@cases("unit", root=False, inner=True)
def test_evaluation_before_recompute(fsdp_world: World, unit: bool) -> None:
    """A forward without gradients, between a forward and its backward, should not disturb a part of
    a unit that is checkpointed, and so runs again in that backward."""
    child = Node(unit=unit, children=(Node("scalar", checkpoint="plain"),))
    steps = (Forward(), Evaluate(), Backward(), Step(), *TRAIN)
    play(Scenario(model=Node(children=(child,)), steps=steps), fsdp_world)


@clause("train.thaw_after_start", Level.OPTIONAL, needs=[Capability.FREEZE_LATER])
def test_thaw_after_start(fsdp_world: World) -> None:
    """A unit that was frozen when the model was sharded must train once it is thawed, if the
    optimizer was given its parameters."""
    model = Node(children=(Node(unit=True, frozen=True),))
    play(Scenario(model=model, steps=(*TRAIN, Freeze("a", thaw=True), *TRAIN)), fsdp_world)


@clause(
    "state.load_shards_after_freezing",
    Level.RECOMMENDED,
    needs=[*SHARDED.needs, Capability.FREEZE_LATER],
)
def test_load_shards_after_freezing(fsdp_world: World, tmp_path: Path) -> None:
    """A sharded checkpoint should restore a unit that has been frozen since it was saved."""
    steps = (*TRAIN, Save("sharded"), *TRAIN, Freeze("a"), Load(), *TRAIN)
    play(Scenario(model=Node(children=(UNIT,)), steps=steps), fsdp_world, tmp_path)
