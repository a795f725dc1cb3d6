"""stream: results must not depend on the device's timing.

A blocking copy or a read of a value waits for the device, and hides races. So these programs have
their inputs on the device first, and look at nothing until they are over.
"""

from __future__ import annotations

import math
from itertools import count
from pathlib import Path

import torch

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Precision,
    Prefetch,
    RaceCheck,
    Strategy,
    World,
    clause,
    expose_races,
    min_world_size,
    pairwise,
    precondition,
    world_size,
)
from fsdp_conformance.suites._cases import (
    OFFLOADS,
    STRATEGIES,
    Arguments,
    cases,
    each_storage,
    each_strategy,
    total,
)
from fsdp_conformance.suites._gradients import PRECISIONS
from fsdp_conformance.suites._racing import DEPTH, WIDTH, Loop, assert_race_free
from fsdp_conformance.suites._training import halve_gradients, halve_in_place

pytestmark = min_world_size(2)

each_place = cases("offload", **OFFLOADS)
each_precision = cases("precision", fp32=None, bf16=PRECISIONS["bf16"])


@clause("stream.training", Level.CORE)
@cases("model", plain={}, frozen={"freeze": True}, checkpointed={"checkpointed": True})
def test_training(fsdp_world: World, model: Arguments) -> None:
    """Sharding and training must be free of races, also with a frozen unit and with activation
    checkpointing."""
    assert_race_free(fsdp_world, Loop.step, **model)


@clause("stream.options", Level.OPTIONAL)
@pairwise(
    strategy=STRATEGIES,
    precision=PRECISIONS,
    prefetch={f"prefetch-{each}": each for each in Prefetch},
)
def test_options(
    fsdp_world: World, strategy: Strategy, precision: Precision | None, prefetch: Prefetch
) -> None:
    """Training must be free of races under every strategy, precision and kind of prefetching."""
    assert_race_free(
        fsdp_world, Loop.step, strategy=strategy, precision=precision, prefetch=prefetch
    )


@clause("stream.own_stream", Level.RECOMMENDED)
def test_own_stream(fsdp_world: World) -> None:
    """A model that is sharded and trained on a stream other than the default should be free of
    races too."""
    fsdp_world.require_accelerator("a stream of one's own")

    with torch.Stream(fsdp_world.device):
        assert_race_free(fsdp_world, Loop.step)


@clause("stream.offload", Level.OPTIONAL, needs=[Capability.CPU_OFFLOAD])
@each_precision
def test_offload(fsdp_world: World, precision: Precision | None) -> None:
    """Under CPU offload the optimizer must wait for the gradients to arrive, and must not change
    shards that are still being copied to the device."""
    assert_race_free(fsdp_world, Loop.step, cpu_offload=True, precision=precision)


@clause("stream.offload_options", Level.OPTIONAL, needs=[Capability.CPU_OFFLOAD], since="0.2.1")
@each_strategy
@cases("prefetch", backward=Prefetch.BACKWARD, forward=Prefetch.FORWARD)
def test_offload_options(fsdp_world: World, strategy: Strategy, prefetch: Prefetch) -> None:
    """Under CPU offload, training must be free of races with every strategy and kind of
    prefetching, which copies a unit to the device while the one before it computes."""
    assert_race_free(fsdp_world, Loop.step, cpu_offload=True, strategy=strategy, prefetch=prefetch)


@clause("stream.evaluation", Level.CORE)
def test_evaluation(fsdp_world: World) -> None:
    """Forward passes without gradients, between steps, must be free of races."""

    def evaluate(loop: Loop) -> None:
        with torch.no_grad():
            loop.forward()
            loop.forward()

    assert_race_free(fsdp_world, evaluate)


@clause("stream.accumulation", Level.CORE)
def test_accumulation(fsdp_world: World) -> None:
    """Accumulating gradients must be free of races."""
    assert_race_free(fsdp_world, Loop.backward)


@clause("stream.no_sync", Level.OPTIONAL, needs=[Capability.NO_SYNC])
@each_precision
def test_no_sync(fsdp_world: World, precision: Precision | None) -> None:
    """Accumulating gradients under `no_sync` must be free of races."""

    def accumulate(loop: Loop) -> None:
        for _ in range(2):
            with loop.model.no_sync():
                loop.backward()

    assert_race_free(fsdp_world, accumulate, precision=precision)


@clause("stream.clip", Level.OPTIONAL, needs=[Capability.CLIP])
def test_clip(fsdp_world: World) -> None:
    """Clipping must wait for the reduction of every gradient."""

    def clip(loop: Loop) -> None:
        loop.backward()
        loop.kept.append(loop.model.clip_grad_norm(0.1, 2.0))
        loop.model.step()
        loop.model.zero_grad()

    assert_race_free(fsdp_world, clip)


@clause("stream.summon", Level.OPTIONAL, needs=[Capability.SUMMON])
@each_place
@cases("arguments", read={}, writeback={"writeback": True}, tocpu={"offload_to_cpu": True})
def test_summon(fsdp_world: World, arguments: Arguments, offload: bool) -> None:
    """A summon must wait for the step before it, and the next forward for what it wrote back."""

    def summon(loop: Loop) -> None:
        with fsdp_world.summon(loop.model, **arguments):
            for weight in loop.probe.parameters().values():
                loop.kept.append(weight.detach().clone())
                if arguments.get("writeback"):
                    weight.detach().mul_(0.5)

    assert_race_free(fsdp_world, summon, cpu_offload=offload)


@clause(
    "stream.state_dict", Level.OPTIONAL, needs=[Capability.STATE_DICT, Capability.LOAD_STATE_DICT]
)
@each_precision
def test_state_dict(fsdp_world: World, precision: Precision | None) -> None:
    """Taking the full state dict between steps, and loading it later, must be free of races."""

    def roll_back(loop: Loop) -> None:
        state = {name: value.clone() for name, value in loop.model.state_dict().items()}
        loop.step()
        loop.model.load_state_dict(state)

    assert_race_free(fsdp_world, roll_back, precision=precision)


@clause("stream.checkpoint", Level.OPTIONAL, needs=[Capability.SHARDED_CHECKPOINT])
def test_checkpoint(fsdp_world: World, tmp_path: Path) -> None:
    """Saving a sharded checkpoint between steps, and loading it later, must be free of races."""
    folders = iter([tmp_path / "first", tmp_path / "second"])

    def roll_back(loop: Loop) -> None:
        loop.model.save_shards(folder := next(folders), optimizer=True)
        loop.step()
        loop.model.load_shards(folder, optimizer=True)

    # Every rank gets a row, since empty shards have a clause of their own.
    ranks = fsdp_world.size
    width = next(rows for rows in count(WIDTH) if math.ceil(rows / ranks) * (ranks - 1) < rows)
    assert_race_free(fsdp_world, roll_back, width=width)


@clause("stream.hybrid", Level.OPTIONAL, needs=[Capability.HYBRID])
@world_size(4)
@each_precision
def test_hybrid(fsdp_world: World, precision: Precision | None) -> None:
    """Under hybrid sharding, training and accumulation must be free of races."""
    assert_race_free(fsdp_world, Loop.backward, replicas=2, precision=precision)


def count_overlaps(check: RaceCheck) -> int:
    """The gathers that can run beside a matrix product that is issued after them."""
    products = [each for each in check.operations if each.name in ("aten::mm", "aten::addmm")]
    precondition(bool(products), "the checker saw the layers' matrix products")
    return sum(
        any(each.index > gather.index and check.concurrent(gather, each) for each in products)
        for gather in check.operations
        if "gather" in gather.name
    )


@clause("stream.prefetch_overlaps", Level.RECOMMENDED, profile=None, effect=Effect.WASTE)
@cases("prefetch", backward=Prefetch.BACKWARD, forward=Prefetch.FORWARD)
def test_prefetch_overlaps(fsdp_world: World, prefetch: Prefetch) -> None:
    """Where prefetching is asked for, the gather of each inner unit but the first should be issued
    before the unit ahead of it computes, and neither should wait for the other.

    Only `sim` shows the ordering, so on GPUs this is not run."""
    world = fsdp_world
    world.require_simulator("seeing the order of streams")
    loop = Loop(world, prefetch=prefetch)
    loop.step()

    with expose_races(world.device, world.seed) as check:
        loss = total(loop.forward())
    if prefetch == Prefetch.BACKWARD:
        with expose_races(world.device, world.seed) as check:
            loop.model.backward(loss)

    assert check
    overlaps = count_overlaps(check)
    assert overlaps >= DEPTH - 2, f"{overlaps} gathers can overlap compute, and {DEPTH - 2} should"


def _step_in_backward(loop: Loop) -> None:
    for _ in range(2):
        loop.backward()


def _gather_by_hand(loop: Loop) -> None:
    finish = loop.model.unshard("2", wait=False)
    loop.model.unshard("", wait=True)
    finish()
    loop.step()


def _keep_gathered(loop: Loop) -> None:
    with loop.model.keep_gathered():
        loop.backward()


def _edit(loop: Loop) -> None:
    loop.backward()
    halve_gradients(loop.model.root_module().parameters())
    loop.model.step()
    loop.model.zero_grad()
    halve_in_place(loop.model.root_module())


_CONTROLS = {
    Capability.UNSHARD: _gather_by_hand,
    Capability.KEEP_GATHERED: _keep_gathered,
    Capability.ROOT_MODULE: _edit,
    Capability.STEP_IN_BACKWARD: _step_in_backward,
}


@clause("stream.by_hand", Level.OPTIONAL, since="0.2.1")
@each_storage
@cases("capability", **{str(each): each for each in _CONTROLS})
def test_by_hand(fsdp_world: World, capability: Capability, options: Arguments) -> None:
    """Gathering by hand, keeping units gathered, editing gradients and weights, and stepping in
    backward must be free of races."""
    fsdp_world.require(capability)
    in_backward = capability == Capability.STEP_IN_BACKWARD
    assert_race_free(fsdp_world, _CONTROLS[capability], in_backward=in_backward, **options)


@clause("stream.combinations", Level.OPTIONAL, since="0.2.1")
@world_size(4)
@pairwise(
    replicas={"flat": None, "two-by-two": 2, "one-shard": 4},
    offload=OFFLOADS,
    precision=PRECISIONS,
    model={"plain": {}, "frozen": {"freeze": True}, "checkpointed": {"checkpointed": True}},
)
def test_combinations(
    fsdp_world: World,
    replicas: int | None,
    offload: bool,
    precision: Precision | None,
    model: Arguments,
) -> None:
    """Accumulation and evaluation must be free of races where hybrid sharding, offload, mixed
    precision, a frozen unit and activation checkpointing meet."""

    def program(loop: Loop) -> None:
        with torch.no_grad():
            loop.forward()
        loop.backward()

    options = {"replicas": replicas, "cpu_offload": offload, "precision": precision}
    assert_race_free(fsdp_world, program, **options, **model)
