"""state and summon: reading, saving and loading at unusual moments.

Each is the general form of a fault that a generated scenario found.
"""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Profile,
    World,
    clause,
    min_world_size,
)
from fsdp_conformance.models.dense import Nested
from fsdp_conformance.suites._cases import cases, when
from fsdp_conformance.suites._saving import SHARDED, WHOLE
from fsdp_conformance.suites._sequences import TRAIN, UNIT, over
from fsdp_conformance.suites._training import rounds_masters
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


@clause(
    "state.saving_before_backward",
    Level.RECOMMENDED,
    needs=[Capability.SHARDED_CHECKPOINT],
    profile=Profile.IRREGULAR,
)
def test_saving_before_backward(fsdp_world: World, tmp_path: Path) -> None:
    """Writing a sharded checkpoint between a forward and its backward should change nothing."""
    steps = (*TRAIN, Forward(), Save("sharded"), Backward(), Step())
    play(over(UNIT, *steps), fsdp_world, tmp_path)


@clause(
    "state.reading_before_recompute",
    Level.RECOMMENDED,
    needs=[Capability.STATE_DICT],
    profile=Profile.IRREGULAR,
    uses=when(Capability.MIXED_PRECISION, precision="bf16"),
)
@cases("precision", fp32="fp32", bf16="bf16")
def test_reading_before_recompute(fsdp_world: World, precision: str) -> None:
    """Reading the state dict between a forward and its backward should not disturb a unit that is
    checkpointed, and so runs again in that backward."""
    child = Node(unit=True, checkpoint="plain")
    steps = (Forward(), Save(), Backward(), Step(), *TRAIN)
    play(over(child, *steps, precision=precision), fsdp_world)


@clause("state.resume_stateless", Level.OPTIONAL, needs=WHOLE.needs)
def test_resume_stateless(fsdp_world: World, tmp_path: Path) -> None:
    """The whole state of an optimizer that holds no tensors, such as plain SGD, must load."""
    play(over(UNIT, *TRAIN, Save("whole"), Load(fresh=True), *TRAIN), fsdp_world, tmp_path)


@clause(
    "state.resume_unused",
    Level.RECOMMENDED,
    uses=lambda kind, **_: (WHOLE if kind == "whole" else SHARDED).needs,
)
@cases("kind", whole="whole", sharded="sharded")
@cases("skip", parameter="", unit="a")
def test_resume_unused(
    fsdp_world: World, tmp_path: Path, skip: str, kind: Literal["whole", "sharded"]
) -> None:
    """A checkpoint should load although a parameter or a unit has never had a gradient, so that the
    optimizer holds no state for it."""
    fsdp_world.require(*(WHOLE if kind == "whole" else SHARDED).needs)
    steps = (Accumulate(skip=skip), Step(), Save(kind), Load(fresh=True), *TRAIN)
    play(over(Node(unit=True, spare=not skip), *steps, optimizer="adam"), fsdp_world, tmp_path)


@clause(
    "state.after_idle_prefetch",
    Level.RECOMMENDED,
    needs=[Capability.FORWARD_PREFETCH],
    profile=Profile.IRREGULAR,
    uses=when(Capability.MIXED_PRECISION, precision="bf16"),
)
@cases("precision", fp32="fp32", bf16="bf16")
def test_after_idle_prefetch(fsdp_world: World, precision: str) -> None:
    """The state should be readable after a forward that prefetched a unit and then left it out."""
    steps = (Accumulate(), Forward(skip="a"))
    scenario = over(UNIT, *steps, prefetch="forward", precision=precision)
    play(scenario, fsdp_world, rounded=rounds_masters(fsdp_world, **scenario.options))


@clause("state.load_shards_after_evaluation", Level.OPTIONAL, needs=SHARDED.needs)
def test_load_shards_after_evaluation(fsdp_world: World, tmp_path: Path) -> None:
    """A sharded checkpoint that is loaded just after a forward without gradients must take effect
    in the next forward."""
    steps = (*TRAIN, Save("sharded"), *TRAIN, Evaluate(), Load(), *TRAIN)
    play(Scenario(model=Node(children=(UNIT,)), steps=steps), fsdp_world, tmp_path)


@clause(
    "summon.inner_first_frees",
    Level.RECOMMENDED,
    needs=[Capability.SUMMON, Capability.SUMMON_UNIT],
    effect=Effect.WASTE,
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


@clause(
    "state.load_shards_after_freezing",
    Level.RECOMMENDED,
    needs=[*SHARDED.needs, Capability.FREEZE_LATER],
)
def test_load_shards_after_freezing(fsdp_world: World, tmp_path: Path) -> None:
    """A sharded checkpoint should restore a unit that has been frozen since it was saved."""
    steps = (*TRAIN, Save("sharded"), *TRAIN, Freeze("a"), Load(), *TRAIN)
    play(Scenario(model=Node(children=(UNIT,)), steps=steps), fsdp_world, tmp_path)
