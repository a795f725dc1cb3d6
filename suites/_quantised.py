"""Train a stack of quantised layers beside plain ones that have the same values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness import Capability, Recipe, Trial, World, adam, assert_same_tensors
from fsdp_conformance.models.quantised import Kind, Quantised, QuantisedStack
from fsdp_conformance.suites._gradients import LOCAL, SYNC, accumulate
from fsdp_conformance.suites._saving import (
    WHOLE,
    Checkpoint,
    advance,
    assert_identical,
    blaming_the_optimizer,
    spare_batch,
)

UNITS = ("1", "2")
APART = (*UNITS, "0.base", "1.base", "2.base")
"""With the quantised weights as units of their own, since a flat parameter has one dtype."""


@dataclass(frozen=True)
class Form:
    """A kind of quantised layer, and how its stack is wrapped."""

    kind: Kind
    needs: tuple[Capability, ...]
    units: tuple[str, ...] = UNITS
    width: int = 7
    on_device: bool = False
    """The model is moved before it is sharded, as quantised ones usually are."""

    def stack(self, world: World, depth: int = 3, width: int | None = None) -> nn.Sequential:
        model = QuantisedStack(self.kind, False, depth, width or self.width)
        return model.to(world.device) if self.on_device else model

    def recipe(self, world: World, seed: int = 0, **more: Any) -> Recipe:
        world.require(*self.needs)
        return world.recipe(world.seeded(partial(self.stack, world), seed), self.units, **more)

    def trial(self, world: World, **more: Any) -> Trial:
        plain = world.recipe(partial(QuantisedStack, self.kind, True, 3, self.width), **more)
        trial = world.trial(self.recipe(world, **more), reference=plain.model)
        trial.frozen_dtypes = False
        return trial


def _bases(trial: Trial) -> dict[str, Quantised]:
    modules = trial.reference.model.named_modules()
    return {f"{at}.": each for at, each in modules if isinstance(each, Quantised)}


def decoded_state(trial: Trial) -> dict[str, Tensor]:
    """Collective: the library's state, with stored codes as the weights that they stand for."""
    return _decoded(trial, trial.sharded.full_state())


def _decoded(trial: Trial, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state = dict(stored)
    for prefix, base in _bases(trial).items():
        own = {at.removeprefix(prefix): state.pop(at) for at in [*state] if at.startswith(prefix)}
        state |= {f"{prefix}weight": base.weight_in(own)} if own else {}
    return state


def realign(trial: Trial) -> None:
    """Weights that differ by a rounding could get other codes."""
    __tracebackhide__ = True
    trial.expect(trial.check_state(decoded_state(trial)))


def _of_trainable(trial: Trial, grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
    __tracebackhide__ = True
    frozen = tuple(at for at, base in _bases(trial).items() if not base.weight.requires_grad)
    if thawed := [at for at, grad in grads.items() if at.startswith(frozen) and grad.ne(0).any()]:
        raise AssertionError(f"the frozen weights {thawed} have gradients")
    return {name: grad for name, grad in grads.items() if not name.startswith(frozen)}


def train(world: World, trial: Trial) -> None:
    """Three steps, the last of which accumulates, and an evaluation."""
    __tracebackhide__ = True
    keeps_local = world.supports(Capability.NO_SYNC) and not trial.recipe.options.cpu_offload
    for passes, then in (
        ([SYNC], realign),
        ([SYNC], realign),
        ([LOCAL if keeps_local else SYNC, SYNC], _evaluate_unread),
    ):
        accumulate(trial, *passes)
        trial.check_grads(_of_trainable(trial, trial.sharded.full_grads()))
        trial.step()
        trial.zero_grad()
        then(trial)


def _evaluate_unread(trial: Trial) -> None:
    """The library goes first, since reading its state could refresh codes that are stale."""
    __tracebackhide__ = True
    (x,) = spare_batch(trial)
    trial.set_mode(False)
    with torch.no_grad():
        output = trial.sharded.forward(x)
    realign(trial)
    with torch.no_grad():
        trial.call_each([lambda _: output, trial.reference.model, trial.baseline.model], x.cpu())
    trial.set_mode(True)


def _assert_whole(trial: Trial, expected: Mapping[str, Tensor]) -> None:
    """A rank would also get back a part that it had taken for the whole."""
    __tracebackhide__ = True
    stored = {name: value.cpu() for name, value in trial.sharded.state_dict().items()}
    for name, whole in trial.sharded.full_state().items():
        if name in stored and stored[name].shape != whole.shape:
            found, wanted = tuple(stored[name].shape), tuple(whole.shape)
            raise AssertionError(f"wrong state dict: {name} has the shape {found}, not {wanted}")
    assert_identical(_decoded(trial, stored), expected, "wrong state dict")


def resume(world: World, form: Form, checkpoint: Checkpoint, folder: Path) -> None:
    """Collective: step, save, load into a model with other weights, and go on in that."""
    __tracebackhide__ = True
    world.require(*checkpoint.needs)
    trial = form.trial(world, optimizer=adam)
    advance(trial)
    realign(trial)
    saved = decoded_state(trial)
    if checkpoint is WHOLE:
        _assert_whole(trial, saved)
    checkpoint.save(trial.sharded, folder)
    trial.sharded = world.shard(form.recipe(world, seed=1, optimizer=adam))
    checkpoint.load(trial.sharded, folder)
    assert_same_tensors(decoded_state(trial), saved, "wrong state after loading")
    advance(trial)
    with blaming_the_optimizer():
        realign(trial)
