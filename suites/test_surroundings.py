"""Where a model starts from, and what surrounds it: a state on rank 0, the CPU, torch's
defaults."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Meter,
    Profile,
    Recipe,
    Sharded,
    World,
    assert_same_tensors,
    clause,
    min_world_size,
    momentum,
    world_size,
)
from fsdp_conformance.models import Hollow, Nested
from fsdp_conformance.models.stack import Stack
from fsdp_conformance.models.transformer import Transformer
from fsdp_conformance.suites._bounds import DEPTHS
from fsdp_conformance.suites._cases import Arguments, cases, each_casting, each_storage, total
from fsdp_conformance.suites._checks import CPU, copies, weights
from fsdp_conformance.suites._footprint import assert_within, sizes_on
from fsdp_conformance.suites._saving import Checkpoint, Factory, each_checkpoint, resume
from fsdp_conformance.suites._training import evaluate, frozen, on_meta, rounded, train_by


def from_state(world: World, model: Factory, units: Any, **options: Any) -> Recipe:
    """`model` on the meta device, with its plain state on rank 0."""
    state = {} if world.rank else world.recipe(model, **options).model().state_dict()
    return replace(world.recipe(model, units, initial_state=state, **options), model=on_meta(model))


def _untied() -> nn.Module:
    model = Transformer()
    model.embedding.weight = nn.Parameter(model.head.weight.detach() * 2)
    return model


@clause(
    "init.from_state",
    Level.OPTIONAL,
    needs=[Capability.INITIAL_STATE],
    effect=Effect.LOST_STATE,
    since="0.2.1",
)
@each_storage
@cases("model", plain=_untied, tied=Transformer, frozen=frozen(_untied, ["blocks.0"]))
def test_from_state(fsdp_world: World, model: Factory, options: Arguments) -> None:
    """A model on the meta device that starts from rank 0's state must have exactly those values,
    with its tied weights still tied and its frozen ones frozen, and must train."""
    world, low = fsdp_world, "precision" in options
    model = rounded(model) if low else model
    plain = world.recipe(model, **options).model
    trial = world.trial(from_state(world, model, Transformer.UNITS, **options), reference=plain)
    trial.frozen_dtypes = not low

    trial.check_state()
    train_by(trial, trial.forward)


@clause("memory.from_state", Level.OPTIONAL, needs=[Capability.INITIAL_STATE], since="0.2.1")
@world_size(4)
def test_memory_from_state(fsdp_world: World) -> None:
    """A model that starts from rank 0's state must leave only its shards on the device, which on
    the way may hold a second copy of them and a few units."""
    world, sizes, peaks, held = fsdp_world, sizes_on(fsdp_world), [], []

    for depth in DEPTHS:
        meter = Meter(world.device)
        world.shard(from_state(world, partial(Stack, depth, sizes.width), Stack.units(depth)))
        peaks.append(meter.peak())
        held.append(meter.held())

    shares = 1 + world.supports(Capability.GRADIENT_BUFFER)
    assert_within(sizes, "after starting", held, sizes.layer(shares), sizes.spare(working=False))
    assert_within(sizes, "the peak of starting", peaks, sizes.layer(shares + 1), sizes.spare(True))


@clause("memory.released", Level.RECOMMENDED, needs=[Capability.ROOT_MODULE], since="0.2.1")
@min_world_size(2)
@cases("trains", inference=False, training=True)
def test_released(fsdp_world: World, trains: bool) -> None:
    """A model that has run, and is dropped, should leave no more than two units on the device once
    garbage is collected.

    The adapter's `close` is not called, since users have no such thing."""
    world, sizes, depth = fsdp_world, sizes_on(fsdp_world), 6 * fsdp_world.size
    recipe = world.recipe(partial(Stack, depth, sizes.width), Stack.units(depth))
    x, meter = torch.ones(1, sizes.width, device=world.device), Meter(world.device)

    def run() -> None:
        model = world.adapter.shard(recipe)
        with torch.set_grad_enabled(trains):
            loss = total(model.forward(x))
        if trains:
            model.backward(loss)

    run()

    # A backend's thread may hold its last tensors for a moment after their collective has ended.
    for _ in range(5):
        gc.collect()
        if (left := meter.held()) <= sizes.spare(working=False):
            return
        time.sleep(0.2)
    raise AssertionError(f"a dropped model leaves {left} bytes on the device")


def on_the_cpu(world: World) -> World:
    return replace(world, device=CPU, group=dist.new_group(backend="gloo"))


CPU_TRAINING = [Capability.CPU_TRAINING]


@clause(
    "device.cpu_training",
    Level.OPTIONAL,
    needs=CPU_TRAINING,
    effect=Effect.WRONG_RESULT,
    since="0.2.1",
)
@each_casting
def test_cpu_training(fsdp_world: World, options: Arguments) -> None:
    """A model that is sharded on the CPU must train and evaluate there, although there is an
    accelerator."""
    world = on_the_cpu(fsdp_world)
    trial = world.trial(world.recipe(Nested, Nested.UNITS, **options))
    train_by(trial, trial.forward)
    evaluate(trial)


@clause(
    "device.cpu_to_cpu", Level.OPTIONAL, needs=CPU_TRAINING, effect=Effect.LOST_STATE, since="0.2.1"
)
@min_world_size(2)
@cases(
    "way",
    summon=(Capability.SUMMON, Capability.SUMMON_OFFLOAD),
    state=(Capability.RANK0_STATE_DICT,),
)
def test_cpu_to_cpu(fsdp_world: World, way: tuple[Capability, ...]) -> None:
    """A summon or a state dict that is to put whole parameters on the CPU must give them also for a
    model that is there already."""
    fsdp_world.require(*way)
    world, saves = on_the_cpu(fsdp_world), Capability.RANK0_STATE_DICT in way
    trial = world.trial(world.recipe(Nested, Nested.UNITS, rank0_state=saves))
    expected = weights(trial)

    if saves:
        state = trial.sharded.rank0_state_dict()
        found = expected if world.rank else copies({name: state[name] for name in expected})
    else:
        with fsdp_world.summon(trial.sharded, offload_to_cpu=True):
            found = copies(trial.probe.parameters())

    assert_same_tensors(found, expected, "wrong parameters on the CPU")


@contextmanager
def _default_dtype(device: torch.device) -> Iterator[None]:
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@clause("module.defaults", Level.RECOMMENDED, profile=Profile.IRREGULAR, since="0.2.1")
@cases("options", plain={}, offload={"cpu_offload": True})
@cases("default", bf16=_default_dtype, device=torch.device)
def test_defaults(
    fsdp_world: World, default: Callable[[Any], AbstractContextManager[object]], options: Arguments
) -> None:
    """An fp32 model should be sharded and trained alike where torch's default dtype is bf16, or its
    default device is the accelerator."""
    world = fsdp_world
    recipe = world.recipe(Nested, Nested.UNITS, **options)
    plain, x = recipe.model(), torch.ones(3, 5, device=world.device) / (1 + world.rank)

    def step(sharded: Sharded) -> None:
        sharded.backward(total(sharded.forward(x)) / 8)
        sharded.step()

    step(usual := world.shard(recipe))
    with default(world.device):
        step(sharded := world.shard(replace(recipe, model=lambda: plain)))

    assert_same_tensors(sharded.full_state(), usual.full_state(), "the default changed the step")


@clause(
    "state.resume_arrangements",
    Level.OPTIONAL,
    effect=Effect.LOST_STATE,
    uses=lambda arrangement, **_: arrangement[0],
    since="0.2.1",
)
@each_checkpoint
@cases(
    "arrangement",
    unwrapped_root=([Capability.UNWRAPPED_ROOT], {"shard_root": False}),
    joined=([Capability.JOINED_UNITS], {"joined": ("inner", "head")}),
    ignored=([Capability.IGNORED_MODULES], {"ignored": ["inner.entry"]}),
)
def test_resume_arrangements(
    fsdp_world: World, tmp_path: Path, arrangement: tuple[object, Arguments], checkpoint: Checkpoint
) -> None:
    """A checkpoint, whole or sharded, must restore a model whose root is no unit, whose units are
    joined, or which has a frozen module that is ignored."""
    more = arrangement[1]
    model = frozen(Hollow, more.get("ignored", ()))
    resume(fsdp_world, checkpoint, tmp_path, model, units=Hollow.UNITS, optimizer=momentum, **more)
