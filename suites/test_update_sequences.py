"""accumulate, clip and precision: unusual ways to the gradients of one update.

Each is the general form of a fault that a generated scenario found.
"""

from __future__ import annotations

from fsdp_conformance.harness import Capability, Level, Profile, World, clause, world_size
from fsdp_conformance.suites._sequences import TRAIN, UNIT, over
from fsdp_conformance.suites.scenarios import (
    Accumulate,
    Clip,
    Evaluate,
    Node,
    Scenario,
    Step,
    play,
)


@clause("accumulate.one_element", Level.CORE, profile=Profile.IRREGULAR)
def test_one_element(fsdp_world: World) -> None:
    """Gradients must add up in a unit that holds a single element, whose shard is as large as the
    whole."""
    play(over(Node("scalar", unit=True), Accumulate(), *TRAIN), fsdp_world)


@clause(
    "accumulate.unit_left_out",
    Level.RECOMMENDED,
    needs=[Capability.NO_SYNC],
    profile=Profile.IRREGULAR,
)
def test_unit_left_out(fsdp_world: World) -> None:
    """A unit's gradients from under `no_sync` should be reduced by the step's last backward, even
    if that pass leaves the unit out."""
    steps = (Accumulate(sync=False), Accumulate(skip="a"), Step(), *TRAIN)
    play(over(UNIT, *steps), fsdp_world)


@clause("clip.after_evaluation", Level.OPTIONAL, needs=[Capability.CLIP], profile=Profile.IRREGULAR)
def test_clip_after_evaluation(fsdp_world: World) -> None:
    """Clipping must take in all gradients, even if an evaluation has run since backward."""
    play(over(UNIT, Accumulate(), Evaluate(), Clip()), fsdp_world)


@clause(
    "precision.frozen_weights",
    Level.RECOMMENDED,
    needs=[Capability.MIXED_PRECISION],
    profile=Profile.FINE_TUNING,
)
def test_frozen_weights(fsdp_world: World) -> None:
    """Under mixed precision, a frozen parameter should keep its values and dtype in the state."""
    model = Node(children=(Node(unit=True, frozen=True), UNIT))
    play(Scenario(model=model, precision="bf16", steps=TRAIN), fsdp_world)


@clause("precision.single_rank", Level.OPTIONAL, needs=[Capability.MIXED_PRECISION])
@world_size(1)
def test_single_rank(fsdp_world: World) -> None:
    """Under mixed precision, gradients must also be right where one shard holds everything."""
    play(Scenario(model=Node(children=(UNIT,)), precision="bf16", steps=TRAIN), fsdp_world)
