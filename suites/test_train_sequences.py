"""train: unusual models and orders of steps.

Each is the general form of a fault that a generated scenario found.
"""

from __future__ import annotations

from fsdp_conformance.harness import Capability, Level, Profile, World, clause
from fsdp_conformance.suites._cases import cases, when
from fsdp_conformance.suites._sequences import TRAIN, UNIT, over
from fsdp_conformance.suites.scenarios import (
    Accumulate,
    Backward,
    Evaluate,
    Forward,
    Freeze,
    Node,
    Scenario,
    Step,
    play,
)

TWICE = Node(unit=True, twice=True, checkpoint="reentrant")


@clause(
    "train.reentrant_part",
    Level.RECOMMENDED,
    needs=[Capability.REENTRANT_CHECKPOINT],
    profile=Profile.IRREGULAR,
    uses=when(Capability.MIXED_PRECISION, precision="bf16"),
)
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


@clause(
    "train.reentrant_twice",
    Level.RECOMMENDED,
    needs=[Capability.REENTRANT_CHECKPOINT],
    profile=Profile.IRREGULAR,
)
@cases(
    "scenario",
    fp32=over(TWICE, *TRAIN),
    bf16=over(TWICE, *TRAIN, precision="bf16"),
    offload=over(TWICE, *TRAIN, offload=True),
)
def test_reentrant_twice(fsdp_world: World, scenario: Scenario) -> None:
    """A unit that is called twice, each time under a reentrant checkpoint, should get the gradients
    of both calls."""
    play(scenario, fsdp_world)


@clause(
    "train.unused_units_offload",
    Level.OPTIONAL,
    needs=[Capability.CPU_OFFLOAD],
    profile=Profile.IRREGULAR,
)
def test_unused_units_offload(fsdp_world: World) -> None:
    """Under CPU offload, a unit that no rank calls in a step must not get the gradient of an
    earlier step."""
    steps = (Accumulate(), Step(), Accumulate(skip="a"), Step(), *TRAIN)
    play(over(UNIT, *steps, offload=True), fsdp_world)


@clause(
    "train.freeze_after_evaluation",
    Level.OPTIONAL,
    needs=[Capability.FREEZE_LATER],
    profile=Profile.IRREGULAR,
    uses=when(Capability.SHARD_GRAD_OP, strategy="grad-op"),
)
@cases("strategy", full="full", grad_op="grad-op")
def test_freeze_after_evaluation(fsdp_world: World, strategy: str) -> None:
    """A unit that is frozen right after an evaluation must stay frozen."""
    play(over(UNIT, *TRAIN, Evaluate(), Freeze("a"), *TRAIN, strategy=strategy), fsdp_world)


@clause(
    "train.idle_without_sharding",
    Level.RECOMMENDED,
    needs=[Capability.NO_SHARD],
    profile=Profile.IRREGULAR,
)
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


@clause("train.evaluation_before_recompute", Level.RECOMMENDED, profile=Profile.IRREGULAR)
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
