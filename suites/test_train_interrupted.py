"""train: passes that stop part of the way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import pytest
import torch
from torch import Tensor, nn

from fsdp_conformance.harness import Capability, Level, Profile, World, clause
from fsdp_conformance.models import Nested
from fsdp_conformance.models.scales import Scales
from fsdp_conformance.suites._cases import Arguments, cases, each_casting, total
from fsdp_conformance.suites._saving import spare_batch
from fsdp_conformance.suites._training import (
    each_part,
    exact_steps,
    exact_trial,
    step_by,
    train_by,
)


class Interruption(Exception):
    """Stands for running out of memory."""


def interrupt(*_: object) -> None:
    raise Interruption


@contextmanager
def interrupted(world: World, module: nn.Module, hook: Callable[..., None]) -> Iterator[None]:
    if world.supports(Capability.ONLY_COMPILED):
        torch.compiler.reset()  # A compiled graph does not notice a module's first hook.
    with module.register_forward_hook(hook), pytest.raises(Interruption):
        yield


@clause("train.failed_forward", Level.RECOMMENDED, profile=Profile.IRREGULAR)
@each_part
def test_failed_forward(fsdp_world: World, part: str) -> None:
    """When a forward raises at the same point on all ranks, as on a batch that is too large, the
    error should reach the caller, and training should go on as if that call had not been made."""
    trial = exact_trial(fsdp_world)
    exact_steps(trial, 1)

    (x,) = trial.batch()
    with interrupted(fsdp_world, trial.probe.modules[part], interrupt):
        trial.sharded.forward(x.to(fsdp_world.device))

    exact_steps(trial)


@clause("train.input_gradient_first", Level.RECOMMENDED, profile=Profile.IRREGULAR)
@cases("units", single=(), nested=Scales.UNITS)
def test_input_gradient_first(fsdp_world: World, units: Sequence[str]) -> None:
    """`torch.autograd.grad` for the input alone, as in adversarial training, should give that
    gradient, and should leave a retained graph fit for the backward that follows."""
    trial = exact_trial(fsdp_world, units=units)

    for _ in range(2):
        done = trial.forward()
        grads = [
            torch.autograd.grad(total(output), arguments, retain_graph=True)
            for output, (arguments, _) in zip(done.outputs, done.inputs, strict=True)
        ]
        trial.check(grads, "input gradient")
        trial.backward(done, loss=total)
        trial.finish_step()
    trial.check_state()


@clause("train.recovery", Level.OPTIONAL, needs=[Capability.RECOVERY], since="0.2.1")
@each_casting
@cases("in_backward", forward=False, backward=True)
def test_recovery(fsdp_world: World, in_backward: bool, options: Arguments) -> None:
    """After a forward or a backward that raised half way on all ranks, recovering and forgetting
    the gradients must let training go on as if that pass had not been made."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, **options))
    step_by(trial, trial.forward)
    (x,) = spare_batch(trial)

    def later(module: object, given: object, output: Tensor) -> None:
        output.register_hook(interrupt)

    hook = later if in_backward else interrupt
    with interrupted(fsdp_world, trial.probe.modules["inner.entry"], hook):
        trial.sharded.backward(total(trial.sharded.forward(x)))
    trial.sharded.recover()
    trial.zero_grad()

    train_by(trial, trial.forward)
