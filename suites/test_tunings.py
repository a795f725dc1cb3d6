"""A library's own settings, under which the usual clauses must still hold."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor, nn

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Precision,
    Refused,
    World,
    adam,
    clause,
    min_world_size,
    world_size,
)
from fsdp_conformance.suites._cases import HALF, Arguments, cases
from fsdp_conformance.suites._gradients import LOCAL, SYNC, accumulate
from fsdp_conformance.suites._racing import Loop, assert_race_free
from fsdp_conformance.suites._saving import SHARDED, WHOLE, Checkpoint, resume
from fsdp_conformance.suites._training import end_step, evaluate, on_meta

TUNINGS = [Capability.TUNINGS]


class Varied(nn.Sequential):
    """An embedding and layers of which some divide evenly in either dimension, and some do not."""

    UNITS = ("0", "2", "3")

    def __init__(self) -> None:
        layers = (nn.Sequential(nn.Linear(*each), nn.Tanh()) for each in pairwise([7, 12, 8]))
        super().__init__(nn.Embedding(11, 8), nn.Linear(8, 7), *layers)

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randint(11, (5,), generator=generator),)


def under_each(world: World, check: Callable[[str], object], **options: Any) -> None:
    """A failure names its tuning."""
    __tracebackhide__ = True
    recipe = world.recipe(Varied, Varied.UNITS, **options)
    world.require(*recipe.needs())
    if not (tunings := world.adapter.tunings(recipe)):
        raise Refused("none of the adapter's tunings suits these options")
    for tuning in tunings:
        try:
            check(tuning)
        except Exception as error:
            error.add_note(f"That was under the tuning '{tuning}'.")
            raise


def train_tuned(world: World, **options: Any) -> None:
    __tracebackhide__ = True
    first = LOCAL if world.supports(Capability.NO_SYNC) else SYNC
    clips = world.supports(Capability.CLIP) and "cpu_offload" not in options

    def train(tuning: str) -> None:
        trial = world.trial(world.recipe(Varied, Varied.UNITS, tuning=tuning, **options))
        for passes in ([SYNC], [first, SYNC]):
            accumulate(trial, *passes)
            if clips:
                trial.clip(0.1, 2.0)
            end_step(trial)
        evaluate(trial)
        trial.check_state()

    under_each(world, train, **options)


@clause(
    "train.tunings",
    Level.OPTIONAL,
    needs=TUNINGS,
    uses=[Capability.NO_SYNC, Capability.CLIP],
    since="0.2.1",
)
@cases("options", plain={}, fp16={"precision": HALF}, offload={"cpu_offload": True})
def test_tunings(fsdp_world: World, options: Arguments) -> None:
    """Under each of a library's tunings, training, accumulation and evaluation must be right, also
    with mixed precision and with offload. Without offload, clipping must be too."""
    train_tuned(fsdp_world, **options)


@clause(
    "hybrid.tunings",
    Level.OPTIONAL,
    needs=TUNINGS,
    uses=[Capability.NO_SYNC, Capability.CLIP],
    since="0.2.1",
)
@world_size(4)
@cases("replicas", flat=None, two_by_two=2)
def test_tunings_on_four_ranks(fsdp_world: World, replicas: int | None) -> None:
    """The tunings must hold on four ranks too, which some need for their smaller groups, with and
    without replicas."""
    train_tuned(fsdp_world, replicas=replicas)


@clause("state.tunings", Level.OPTIONAL, needs=TUNINGS, effect=Effect.LOST_STATE, since="0.2.1")
@cases("course", whole=(WHOLE, None), sharded=(SHARDED, None), sharded_fp16=(SHARDED, HALF))
def test_resume(
    fsdp_world: World, tmp_path: Path, course: tuple[Checkpoint, Precision | None]
) -> None:
    """Under each tuning, a checkpoint, whole or sharded, must restore a model and its optimizer."""
    checkpoint, precision = course
    folders = (tmp_path / str(number) for number in count())

    def check(tuning: str) -> None:
        more = {"units": Varied.UNITS, "optimizer": adam, "tuning": tuning, "precision": precision}
        resume(fsdp_world, checkpoint, next(folders), Varied, **more)

    under_each(fsdp_world, check, precision=precision)


@clause(
    "init.tunings",
    Level.OPTIONAL,
    needs=[*TUNINGS, Capability.META_INIT, Capability.LOAD_STATE_DICT],
    since="0.2.1",
)
def test_from_meta(fsdp_world: World) -> None:
    """Under each tuning, a model from the meta device must load a plain model's state, and
    train."""

    def check(tuning: str) -> None:
        recipe = fsdp_world.recipe(on_meta(Varied), Varied.UNITS, meta_init=True, tuning=tuning)
        trial = fsdp_world.trial(recipe, reference=Varied)
        trial.sharded.load_state_dict(trial.recipe.model().state_dict())
        trial.train(1)

    under_each(fsdp_world, check, meta_init=True)


@clause("stream.tunings", Level.OPTIONAL, needs=TUNINGS, since="0.2.1")
@min_world_size(2)
@cases("options", plain={}, bf16={"precision": Precision(torch.bfloat16)})
def test_races(fsdp_world: World, options: Arguments) -> None:
    """Under each tuning, training and accumulation must be free of races."""

    def check(tuning: str) -> None:
        assert_race_free(fsdp_world, Loop.backward, width=12, tuning=tuning, **options)

    under_each(fsdp_world, check, **options)
