"""subclass: quantised weights must stay what they are, in whatever form they travel."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Precision,
    Strategy,
    World,
    min_world_size,
)
from fsdp_conformance.models.quantised import Frozen, Packed, Scaled
from fsdp_conformance.models.stack import Layer, Stack
from fsdp_conformance.suites._cases import LOW_WIDE, Arguments, cases, optional
from fsdp_conformance.suites._footprint import Footprint, Phase
from fsdp_conformance.suites._quantised import APART, Form, resume, train
from fsdp_conformance.suites._racing import Loop, assert_race_free
from fsdp_conformance.suites._saving import Checkpoint, each_checkpoint
from fsdp_conformance.suites._traffic import DEPTH, Run, assert_moves

SCALED = Form(Scaled, (Capability.TENSOR_SUBCLASSES,))
FROZEN = Form(Frozen, (*SCALED.needs, Capability.PARTLY_FROZEN), on_device=True)
each_subclass = cases("form", trainable=SCALED, frozen=FROZEN)


def packed(storage: torch.dtype) -> Form:
    kind = partial(Packed, storage=storage)
    if storage.is_floating_point:
        return Form(kind, (Capability.PACKED_WEIGHTS,), APART)
    return Form(kind, (Capability.INTEGER_WEIGHTS, Capability.PARTLY_FROZEN))


def in_place_of(world: World, form: Form, stack: Stack) -> nn.Module:
    depth = sum(isinstance(each, Layer) for each in stack)
    return form.stack(world, depth, stack.shape[1]).extend(list(stack)[depth:])


@optional("subclass.training", uses=[Capability.NO_SYNC])
@each_subclass
@cases(
    "options",
    plain={},
    bf16={"precision": LOW_WIDE},
    grad_op={"strategy": Strategy.GRAD_OP},
    offload={"cpu_offload": True},
)
def test_training(fsdp_world: World, form: Form, options: Arguments) -> None:
    """A subclass must be gathered by its own methods, anew after every step, with all its inner
    tensors and with what it says about them. Training, accumulation and evaluation must then be
    right, also under mixed precision, without resharding after forward, and with offload.

    The trainable one has a scale, which changes as it trains."""
    train(fsdp_world, form.trial(fsdp_world, **options))


@optional("subclass.stays_frozen", needs=FROZEN.needs, uses=[Capability.NO_SYNC])
def test_stays_frozen(fsdp_world: World) -> None:
    """A frozen subclass must stay frozen when the library moves it to the device."""
    fsdp_world.require_accelerator("moving a model")
    train(fsdp_world, replace(FROZEN, on_device=False).trial(fsdp_world))


@optional("subclass.packed", uses=[Capability.NO_SYNC])
@cases(
    "course",
    fp32=(packed(torch.float32), None),
    bf16=(packed(torch.bfloat16), LOW_WIDE),
    uint8=(packed(torch.uint8), None),
    uint8_bf16=(packed(torch.uint8), LOW_WIDE),
)
def test_packed(fsdp_world: World, course: tuple[Form, Precision | None]) -> None:
    """A frozen parameter of packed codes must keep every bit, in forward, in backward and in the
    state. Mixed precision must not cast integers, nor touch floats that have its dtype already."""
    form, precision = course
    train(fsdp_world, form.trial(fsdp_world, precision=precision))


@optional("subclass.traffic", effect=Effect.WASTE)
@min_world_size(2)
@each_subclass
def test_traffic(fsdp_world: World, form: Form) -> None:
    """A subclass must travel in its compact form. If that has a part F of the bytes of fp32, a step
    must gather from F P to 2 F P."""
    fsdp_world.require(*form.needs)
    bases = [f"{index}.base" for index in range(DEPTH)] * (form is FROZEN)
    part, reduced = (0.5, 0) if form is FROZEN else (0.25, 1)

    wire = Run(fsdp_world, bases, partial(form.stack, fsdp_world)).step()

    assert_moves(fsdp_world, wire, gathered=(part, 2 * part), reduced=(reduced, reduced))


@optional("subclass.memory", effect=Effect.WASTE)
@min_world_size(2)
@each_subclass
def test_memory(fsdp_world: World, form: Form) -> None:
    """A rank must hold a subclass's shard in the form that it came in, and must free the inner
    tensors of its gathered form after forward and after backward."""
    fsdp_world.require(*form.needs)
    footprint = Footprint(fsdp_world, prepare=partial(in_place_of, fsdp_world, form))
    stored, gradients = (0.5, 0) if form is FROZEN else (1, 1)
    footprint.gradient_buffer *= gradients

    for when in (Phase.AFTER_FORWARD, Phase.EVALUATION_PEAK, Phase.WITHOUT_GRADIENTS):
        footprint.assert_holds(when, stored)
    footprint.assert_holds(Phase.AFTER_BACKWARD, stored + gradients)


@optional("subclass.streams")
@min_world_size(2)
@each_subclass
def test_streams(fsdp_world: World, form: Form) -> None:
    """Gathering a subclass, with the work of its own methods, must be free of races."""
    fsdp_world.require(*form.needs)
    assert_race_free(fsdp_world, Loop.backward, prepare=partial(in_place_of, fsdp_world, form))


@optional("subclass.checkpoint", effect=Effect.LOST_STATE)
@each_checkpoint
@cases("form", trainable=SCALED, frozen=FROZEN, packed=packed(torch.float32))
def test_checkpoint(fsdp_world: World, tmp_path: Path, form: Form, checkpoint: Checkpoint) -> None:
    """A checkpoint, whole or sharded, must bring quantised weights into a model that had others,
    and that model must go on from them. A whole one must have all of each weight on every rank."""
    resume(fsdp_world, form, checkpoint, tmp_path)
