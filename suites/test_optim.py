"""optim: the optimizers that torch ships, and what happens around their steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.swa_utils import get_ema_avg_fn

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    OptimizerFactory,
    Precision,
    Profile,
    Situation,
    World,
    adam,
    clause,
    momentum,
    pairwise,
    world_size,
)
from fsdp_conformance.models import Nested
from fsdp_conformance.models.layouts import Chain
from fsdp_conformance.suites._cases import ROOT, Arguments, cases, each_storage
from fsdp_conformance.suites._optimizers import ELEMENTWISE, IMPLEMENTATIONS, Kept, adafactor, muon
from fsdp_conformance.suites._saving import Checkpoint, each_checkpoint, reseeded, resume
from fsdp_conformance.suites._training import (
    exact_steps,
    exact_trial,
    halve_gradients,
    parameters_of,
    step_by,
    train_by,
)


@clause("optim.elementwise", Level.OPTIONAL, profile=Profile.IRREGULAR, since="0.2.1")
@cases("optimizer", **ELEMENTWISE)
def test_elementwise(fsdp_world: World, optimizer: OptimizerFactory) -> None:
    """Every optimizer of torch's that treats each element by itself must give the plain model's
    steps, with all its options, or must be refused."""
    with fsdp_world.may_refuse(Situation.UNSUITED_OPTIMIZER):
        fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, optimizer=optimizer)).train(3)


@clause("optim.implementations", Level.OPTIONAL, since="0.2.1")
@each_storage
@cases("optimizer", **IMPLEMENTATIONS)
def test_implementations(
    fsdp_world: World, optimizer: OptimizerFactory, options: Arguments
) -> None:
    """The for-loop, foreach and fused implementations of an optimizer must give the same steps, as
    must a learning rate that is a tensor, or must be refused. The next forward must see each
    step."""
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, optimizer=optimizer, **options)
    with fsdp_world.may_refuse(Situation.UNSUITED_OPTIMIZER):
        trial = fsdp_world.trial(recipe)
        train_by(trial, trial.forward, 3)


def _matrices() -> nn.Module:
    sizes = [(7, 5), (5, 8), (8, 1)]
    return Chain(7, *(nn.Sequential(nn.Linear(*each, bias=False), nn.Tanh()) for each in sizes))


@clause("optim.whole_tensors", Level.RECOMMENDED, profile=Profile.IRREGULAR, since="0.2.1")
@cases("optimizer", muon=muon, adafactor=adafactor)
def test_whole_tensors(fsdp_world: World, optimizer: OptimizerFactory) -> None:
    """An optimizer that looks at a whole matrix, as Muon and Adafactor do, should give the plain
    model's steps, or should be refused.

    Muon's own refusal of a parameter that is no matrix counts."""
    world, problems = fsdp_world, []

    def watched(parameters: Iterable[Any]) -> optim.Optimizer:
        try:
            return optimizer(parameters)
        except ValueError as refusal:
            problems.append(refusal)
            raise

    try:
        with world.may_refuse(Situation.UNSUITED_OPTIMIZER):
            trial = world.trial(world.recipe(_matrices, ["1", "2"], optimizer=watched))
            trial.computes_in(torch.bfloat16 if optimizer is muon else torch.float32)
            for _ in range(2):
                trial.backward(trial.forward())
                trial.finish_step()
                trial.realign()
    except ValueError as raised:
        if raised not in problems:
            raise


@clause("optim.schedules", Level.OPTIONAL, since="0.2.1")
@cases("options", plain={}, offload={"cpu_offload": True})
def test_schedules(fsdp_world: World, options: Arguments) -> None:
    """What a scheduler writes to the groups of the optimizer that the user has built, a rate or a
    momentum, must hold from the next step on."""
    factory = Kept(momentum)
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, optimizer=factory, **options))
    schedulers = [optim.lr_scheduler.OneCycleLR(each, 0.25, 7) for each in factory.built]

    for _ in range(4):
        trial.backward(trial.forward())
        trial.finish_step()
        for scheduler in schedulers:
            scheduler.step()
    trial.check_state()


@clause(
    "optim.resume",
    Level.OPTIONAL,
    profile=Profile.CHECKPOINTING,
    effect=Effect.LOST_STATE,
    since="0.2.1",
)
@each_checkpoint
@cases(
    "optimizer",
    **{name: ELEMENTWISE[name] for name in ("amsgrad", "adagrad", "nadam", "rmsprop")},
    **{name: IMPLEMENTATIONS[name] for name in ("fused", "tensor_rate")},
)
def test_resume(
    fsdp_world: World, tmp_path: Path, optimizer: OptimizerFactory, checkpoint: Checkpoint
) -> None:
    """A checkpoint must restore the state of any optimizer that is not refused: further moments,
    numbers besides the step count, a state that exists before the first step, and counts or rates
    in tensors."""
    with fsdp_world.may_refuse(Situation.UNSUITED_OPTIMIZER):
        resume(fsdp_world, checkpoint, tmp_path, optimizer=optimizer)


def _replace(weights: Sequence[Tensor]) -> None:
    for weight in weights:
        weight.grad = None if weight.grad is None else weight.grad * 0.5


@clause("optim.gradient_edits", Level.OPTIONAL, needs=ROOT, since="0.2.1")
@each_storage
@cases(
    "edit",
    scaled=halve_gradients,
    replaced=_replace,
    clipped_by_value=lambda weights: nn.utils.clip_grad_value_(weights, 0.02),
)
def test_gradient_edits(
    fsdp_world: World, edit: Callable[[Sequence[Tensor]], object], options: Arguments
) -> None:
    """What is done to the parameters' gradients element by element, in place or by assignment, must
    be what the step uses. The module's own `zero_grad` must then forget them."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, **options))

    for _ in range(2):
        trial.backward(trial.forward())
        for weights in parameters_of(trial):
            edit(weights)
        trial.step()
        trial.sharded.root_module().zero_grad()
        trial.zero_reference()
        trial.realign()


@clause(
    "optim.step_in_backward", Level.OPTIONAL, needs=[Capability.STEP_IN_BACKWARD], since="0.2.1"
)
@each_storage
def test_step_in_backward(fsdp_world: World, options: Arguments) -> None:
    """Where each parameter is stepped as soon as its gradient is reduced, the inputs' gradients and
    the weights must be those of a step after the backward."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, optimizer=adam, **options))
    trial.sharded.step_in_backward()

    for _ in range(3):
        trial.backward(trial.forward())
        trial.step_reference()
        trial.zero_reference()
        if "precision" in options:
            trial.realign()
    trial.check_state()


@clause("optim.averaged_weights", Level.OPTIONAL, needs=ROOT, since="0.2.1")
@each_storage
def test_averaged_weights(fsdp_world: World, options: Arguments) -> None:
    """A second model that is sharded alike must be able to hold a moving average of the first,
    taken parameter by parameter, and must then compute with it."""
    world, average = fsdp_world, get_ema_avg_fn(0.5)
    trial = world.trial(world.recipe(Nested, Nested.UNITS, **options))
    averaged = world.trial(world.recipe(reseeded(world, Nested), Nested.UNITS, **options))
    expected = {name: each.detach().float() for name, each in averaged.reference.masters.items()}

    for step in range(2):
        step_by(trial, trial.forward)
        for kept, weight in zip(parameters_of(averaged)[0], parameters_of(trial)[0], strict=True):
            kept.detach().copy_(average(kept.detach(), weight.detach(), step))
        state = trial.sharded.full_state()
        expected = {name: average(each, state[name], step) for name, each in expected.items()}

    averaged.expect(expected)
    with torch.no_grad():
        averaged.forward()
    averaged.check_state()


@clause(
    "optim.gradient_divisor", Level.OPTIONAL, needs=[Capability.GRADIENT_DIVISOR], since="0.2.1"
)
@pairwise(
    divisor={"by-eight": 8.0, "by-one": 1.0, "by-two": 2.0},
    precision={"fp32": None, "fp16": Precision(torch.float16)},
    replicas={"flat": None, "one-shard": 2},
)
@world_size(2)
def test_gradient_divisor(
    fsdp_world: World, divisor: float, precision: Precision | None, replicas: int | None
) -> None:
    """With a divisor, a gradient must be the sum over all ranks, divided by it once."""
    trial = exact_trial(
        fsdp_world, gradient_divisor=divisor, precision=precision, replicas=replicas
    )
    exact_steps(trial)
