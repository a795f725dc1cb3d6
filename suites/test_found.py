"""Clauses of several areas, each the general form of a fault that a generated scenario found."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from fsdp_conformance.harness import Capability, Level, World, clause
from fsdp_conformance.suites._cases import cases
from fsdp_conformance.suites._saving import SHARDED, WHOLE
from fsdp_conformance.suites.scenarios import (
    Accumulate,
    Action,
    Backward,
    Clip,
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


def over(child: Node, *steps: Action, **options: Any) -> Scenario:
    """A scenario whose root has a layer of its own and one child."""
    return Scenario(model=Node(children=(child,)), steps=steps, **options)


@clause("accumulate.one_element", Level.CORE)
def test_one_element(fsdp_world: World) -> None:
    """Gradients must add up in a unit that holds a single element, whose shard is as large as the
    whole."""
    play(over(Node("scalar", unit=True), Accumulate(), *TRAIN), fsdp_world)


@clause("train.reentrant_part", Level.RECOMMENDED, needs=[Capability.REENTRANT_CHECKPOINT])
@cases(
    "child",
    root=Node(children=(Node(checkpoint="reentrant"),)),
    inner=Node(unit=True, children=(Node(children=(Node(checkpoint="reentrant"),)),)),
)
@cases("precision", fp32="fp32", bf16="bf16")
def test_reentrant_part(fsdp_world: World, precision: str, child: Node) -> None:
    """A reentrant checkpoint should be able to cover some of a unit's parameters, while others are
    used before it."""
    play(over(child, *TRAIN, precision=precision), fsdp_world)


@clause("train.reentrant_twice", Level.RECOMMENDED, needs=[Capability.REENTRANT_CHECKPOINT])
@cases("options", fp32={}, bf16={"precision": "bf16"}, offload={"offload": True})
def test_reentrant_twice(fsdp_world: World, options: dict[str, Any]) -> None:
    """A unit that is called twice, each time under a reentrant checkpoint, should get the gradients
    of both calls."""
    child = Node(unit=True, twice=True, checkpoint="reentrant")
    play(over(child, *TRAIN, **options), fsdp_world)


@clause("state.saving_before_backward", Level.RECOMMENDED, needs=[Capability.SHARDED_CHECKPOINT])
def test_saving_before_backward(fsdp_world: World, tmp_path: Path) -> None:
    """Writing a sharded checkpoint between a forward and its backward should change nothing."""
    steps = (*TRAIN, Forward(), Save("sharded"), Backward(), Step())
    play(over(UNIT, *steps), fsdp_world, tmp_path)


@clause("state.reading_before_recompute", Level.RECOMMENDED, needs=[Capability.STATE_DICT])
@cases("precision", fp32="fp32", bf16="bf16")
def test_reading_before_recompute(fsdp_world: World, precision: str) -> None:
    """Reading the state dict between a forward and its backward should not disturb a unit that is
    checkpointed, and so runs again in that backward."""
    child = Node(unit=True, checkpoint="plain")
    steps = (Forward(), Save(), Backward(), Step(), *TRAIN)
    play(over(child, *steps, precision=precision), fsdp_world)


@clause("train.unused_units_offload", Level.OPTIONAL, needs=[Capability.CPU_OFFLOAD])
def test_unused_units_offload(fsdp_world: World) -> None:
    """Under CPU offload, a unit that no rank calls in a step must not get the gradient of an
    earlier step."""
    steps = (Accumulate(), Step(), Accumulate(skip="a"), Step(), *TRAIN)
    play(over(UNIT, *steps, offload=True), fsdp_world)


@clause("state.resume_stateless", Level.OPTIONAL, needs=WHOLE.needs)
def test_resume_stateless(fsdp_world: World, tmp_path: Path) -> None:
    """The whole state of an optimizer that holds no tensors, such as plain SGD, must load."""
    play(over(UNIT, *TRAIN, Save("whole"), Load(fresh=True), *TRAIN), fsdp_world, tmp_path)


@clause("accumulate.unit_left_out", Level.RECOMMENDED, needs=[Capability.NO_SYNC])
def test_unit_left_out(fsdp_world: World) -> None:
    """A unit's gradients from under `no_sync` should be reduced by the step's last backward, even
    if that pass leaves the unit out."""
    steps = (Accumulate(sync=False), Accumulate(skip="a"), Step(), *TRAIN)
    play(over(UNIT, *steps), fsdp_world)


@clause("train.freeze_after_evaluation", Level.OPTIONAL, needs=[Capability.FREEZE_LATER])
@cases("strategy", full="full", grad_op="grad-op")
def test_freeze_after_evaluation(fsdp_world: World, strategy: str) -> None:
    """A unit that is frozen right after an evaluation must stay frozen."""
    play(over(UNIT, *TRAIN, Evaluate(), Freeze("a"), *TRAIN, strategy=strategy), fsdp_world)


@clause("clip.after_evaluation", Level.OPTIONAL, needs=[Capability.CLIP])
def test_clip_after_evaluation(fsdp_world: World) -> None:
    """Clipping must take in all gradients, even if an evaluation has run since backward."""
    play(over(UNIT, Accumulate(), Evaluate(), Clip()), fsdp_world)


@clause("state.resume_unused", Level.RECOMMENDED)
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


@clause("train.idle_without_sharding", Level.RECOMMENDED, needs=[Capability.NO_SHARD])
@cases(
    "scenario",
    called=over(
        Node("none", unit=True, children=(Node(),)), Accumulate(skip="a.a"), strategy="none"
    ),
    prefetched=over(
        UNIT, Accumulate(), Accumulate(skip="a"), *TRAIN, strategy="none", prefetch="forward"
    ),
)
def test_idle_without_sharding(fsdp_world: World, scenario: Scenario) -> None:
    """Without sharding, a unit that is called or prefetched, and then gets no gradient, should keep
    its parameters."""
    play(scenario, fsdp_world)


@clause("state.after_idle_prefetch", Level.RECOMMENDED, needs=[Capability.FORWARD_PREFETCH])
@cases("precision", fp32="fp32", bf16="bf16")
def test_after_idle_prefetch(fsdp_world: World, precision: str) -> None:
    """The state should be readable after a forward that prefetched a unit and then left it out."""
    steps = (Accumulate(), Forward(skip="a"))
    play(over(UNIT, *steps, prefetch="forward", precision=precision), fsdp_world)
