"""loop: whole runs through a library's own loop, or its own calls for one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Loop,
    LoopTrial,
    Meter,
    OptimizerFactory,
    Precision,
    Strategy,
    World,
    adam,
    clause,
    min_world_size,
    momentum,
    pairwise,
    sgd,
)
from fsdp_conformance.models import Nested
from fsdp_conformance.models.stack import SAVED, Stack
from fsdp_conformance.models.stateful import Counted
from fsdp_conformance.suites._bounds import DEPTHS
from fsdp_conformance.suites._cases import (
    HALF,
    LOW,
    OFFLOADS,
    STRATEGIES,
    Arguments,
    cases,
    total,
)
from fsdp_conformance.suites._checks import assert_dtype
from fsdp_conformance.suites._footprint import Phase, assert_within, sizes_on
from fsdp_conformance.suites._saving import assert_identical, reseeded
from fsdp_conformance.suites._stepping import StepProbe
from fsdp_conformance.suites._training import rounded

BF16 = torch.bfloat16
SCALED = {"precision": HALF, "loss_scale": 256.0}

fitting = partial(clause, level=Level.OPTIONAL, needs=[Capability.FIT], since="0.2.3")


def loop_trial(world: World, **more: Any) -> LoopTrial:
    return LoopTrial(world, world.recipe(Nested, Nested.UNITS, **more))


@fitting("loop.weights")
@pairwise(
    strategy=STRATEGIES,
    precision={"fp32": None, "bf16": LOW},
    offload=OFFLOADS,
    optimizer={"sgd": sgd, "adam": adam},
)
def test_weights(
    fsdp_world: World,
    strategy: Strategy,
    precision: Precision | None,
    offload: bool,
    optimizer: OptimizerFactory,
) -> None:
    """After some steps, weights and buffers must be those of the unsharded model that was trained
    on all ranks' batches."""
    more: Arguments = {"strategy": strategy, "precision": precision, "cpu_offload": offload}
    trial = loop_trial(fsdp_world, optimizer=optimizer, **more)

    trial.fit(trial.loop(trial.batches(3)))


@fitting("loop.accumulation")
@cases(
    "options",
    plain={},
    grad_op={"strategy": Strategy.GRAD_OP},
    bf16={"precision": LOW},
    scaled=SCALED,
    offload={"cpu_offload": True},
)
def test_accumulation(fsdp_world: World, options: Arguments) -> None:
    """With several batches to a step, the library must step once for them all, along the gradient
    of their mean loss, and carry nothing over into the next step."""
    trial = loop_trial(fsdp_world, optimizer=momentum, **options)

    trial.fit(trial.loop(trial.batches(6), accumulate=3))


@fitting("loop.clipping", uses=lambda by, **_: [by])
@cases("options", plain={}, scaled=SCALED)
@cases("accumulate", single=1, accumulated=2)
@cases("by", norm=Capability.CLIP, value=Capability.CLIP_VALUE)
def test_clipping(fsdp_world: World, by: Capability, accumulate: int, options: Arguments) -> None:
    """Clipping must act once in a step, on the gradients of all ranks and batches, after they are
    reduced and unscaled."""
    trial = loop_trial(fsdp_world, **options)
    limit = {"max_norm": 0.125} if by == Capability.CLIP else {"max_value": 2**-6}

    trial.fit(trial.loop(trial.batches(2 * accumulate), accumulate=accumulate, **limit))


@fitting("loop.master_weights")
@cases("options", bf16={"precision": LOW}, scaled=SCALED)
def test_master_weights(fsdp_world: World, options: Arguments) -> None:
    """Under mixed precision the optimizer must step fp32 weights, with fp32 gradients and moments,
    and they must end as the unsharded model's fp32 weights do."""
    probe = StepProbe(adam)
    trial = loop_trial(fsdp_world, optimizer=adam, **options)

    trial.fit(trial.loop(trial.batches(2)), probe)

    assert_dtype(probe.take_elementwise(), torch.float32, "what the optimizer steps")


@fitting("loop.true_precision", needs=[Capability.FIT, Capability.TRUE_PRECISION])
def test_true_precision(fsdp_world: World) -> None:
    """Under true bf16 the optimizer must step bf16 weights, with bf16 gradients and moments, and
    they must end as those of the model that was cast to bf16."""
    world, probe = fsdp_world, StepProbe(adam)
    recipe = world.recipe(rounded(Nested), Nested.UNITS, optimizer=adam, true_precision=BF16)
    trial = LoopTrial(world, recipe)

    trial.fit(trial.loop(trial.batches(2)), probe)

    assert_dtype(probe.take_elementwise(), BF16, "what the optimizer steps")


def last_step(world: World, depth: int, optimizer: OptimizerFactory, **more: Any) -> list[int]:
    """The bytes held after the last of three steps of a stack, and the peak within it."""
    width, readings = sizes_on(world).width, []

    def watched(parameters: Iterable[Any]) -> torch.optim.Optimizer:
        built = optimizer(parameters)
        built.register_step_post_hook(lambda *_: readings.append([meter.held(), meter.peak()]))
        return built

    recipe = world.recipe(
        partial(Stack, depth, width), Stack.units(depth), optimizer=watched, **more
    )
    precision = recipe.options.precision or Precision(recipe.options.true_precision)
    batch = (torch.ones(1, width, device=world.device, dtype=precision.param),)
    meter = Meter(world.device)
    world.fit(recipe, Loop(batches=[batch] * 3, loss=total))
    assert len(readings) >= 3, f"three batches led to {len(readings)} steps of the optimizer"
    last = readings[-(len(readings) // 3) :]  # A library may step its groups one by one.
    return [last[-1][0], max(peak for _, peak in last) - meter.workspace]


@fitting("loop.memory", effect=Effect.WASTE)
@min_world_size(2)
@cases("options", plain={}, bf16={"precision": LOW}, true_bf16={"true_precision": BF16})
def test_memory(fsdp_world: World, options: Arguments) -> None:
    """After a step of Adam a rank must hold no more than its shares of the parameters, the
    gradients and two moments. Under SGD the peak of a step must stay within two shares and the
    activations.

    Mixed precision may add a copy of the shards in 16 bits. Under true bf16 a share is half as
    large."""
    world, sizes = fsdp_world, sizes_on(fsdp_world)
    size, copy = (0.5 if "true_precision" in options else 1), 0.5 * ("precision" in options)
    itemsize = 2 if options else 4

    held = [last_step(world, depth, adam, **options)[0] for depth in DEPTHS]
    peaks = [last_step(world, depth, sgd, **options)[1] for depth in DEPTHS]

    resting = sizes.layer(4 * size + copy, itemsize=itemsize)
    assert_within(sizes, Phase.AFTER_STEP, held, resting, sizes.spare(working=False))
    working = sizes.layer(2 * size + copy, saved=SAVED, itemsize=itemsize)
    assert_within(sizes, "the peak of a step", peaks, working, sizes.spare(working=True))


@fitting("loop.resume", uses=lambda kind, **_: [kind])
@cases("options", plain={}, bf16={"precision": LOW})
@cases("kind", sharded=Capability.SHARDED_CHECKPOINT, whole=Capability.WHOLE_CHECKPOINT)
def test_resume(fsdp_world: World, kind: Capability, options: Arguments, tmp_path: Path) -> None:
    """A run that resumes from another's checkpoint, with a model of other values, must end exactly
    as one run over all the batches does."""
    world, folder = fsdp_world, tmp_path / "saved"
    whole = kind == Capability.WHOLE_CHECKPOINT
    recipe = world.recipe(Counted, Counted.UNITS, optimizer=adam, whole_checkpoint=whole, **options)
    other = replace(recipe, model=world.recipe(reseeded(world), **options).model)
    trial = LoopTrial(world, recipe)
    batches = trial.batches(4)

    trial.fit(trial.loop(batches[:2], save_to=folder))
    resumed = world.fit(other, trial.loop(batches[2:], resume_from=folder))

    unbroken = world.fit(recipe, trial.loop(batches))
    assert_identical(resumed, unbroken, "resuming differs from never stopping")
