"""train: passes that stop part of the way."""

from __future__ import annotations

from collections.abc import Sequence

import pytest
import torch

from fsdp_conformance.harness import Level, Profile, World, clause
from fsdp_conformance.models.scales import Scales
from fsdp_conformance.suites._cases import cases, total
from fsdp_conformance.suites._training import each_part, exact_steps, exact_trial


class Interruption(Exception):
    """Stands for running out of memory."""


@clause("train.failed_forward", Level.RECOMMENDED, profile=Profile.IRREGULAR)
@each_part
def test_failed_forward(fsdp_world: World, part: str) -> None:
    """When a forward raises at the same point on all ranks, as on a batch that is too large, the
    error should reach the caller, and training should go on as if that call had not been made."""
    trial = exact_trial(fsdp_world)
    exact_steps(trial, 1)

    def interrupt(*_: object) -> None:
        raise Interruption

    (x,) = trial.batch()
    with trial.probe.modules[part].register_forward_hook(interrupt), pytest.raises(Interruption):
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
