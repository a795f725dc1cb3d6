"""Take a library and the reference through a scenario, and compare them after each step."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.harness import (
    Capability,
    GradsFromStep,
    Pass,
    Refused,
    Sharded,
    Situation,
    Trial,
    World,
)
from fsdp_conformance.models.trees import Tree
from fsdp_conformance.suites._checks import copies
from fsdp_conformance.suites._optimizers import ELEMENTWISE, IMPLEMENTATIONS, Kept
from fsdp_conformance.suites._saving import SHARDED, WHOLE
from fsdp_conformance.suites._training import (
    OPTIMIZERS,
    evaluate,
    halve_gradients,
    halve_weights,
    parameters_of,
)
from fsdp_conformance.suites._units import owned
from fsdp_conformance.suites.scenarios import language as say
from fsdp_conformance.suites.scenarios.course import Course
from fsdp_conformance.suites.scenarios.texts import as_python

_MAX_NORM = 0.125
_MAY_REFUSE = (Situation.UNSUITED_OPTIMIZER, Situation.CONVERSION)
_OPTIMIZERS = {**OPTIMIZERS, "fused": IMPLEMENTATIONS["fused"], "rmsprop": ELEMENTWISE["rmsprop"]}


def play(
    scenario: say.Scenario, world: World, folder: Path | None = None, *, rounded: bool = True
) -> None:
    """Collective. Checkpoints with an optimizer need a `folder` that the ranks share. `rounded` is
    `World.rounds_weights`, so that a scenario plays the same in any test."""
    __tracebackhide__ = True
    where = "before the scenario's first step"
    try:
        player = _Player(scenario, replace(world, rounds_weights=rounded), folder)
        for number, action in enumerate(scenario.steps, 1):
            where = f"in step {number} of the scenario, {as_python(action)}"
            player.take(action)
        where = "on reading the state after the scenario's last step"
        player.finish()
    except Exception as error:
        if any(world.is_refusal(each, error) for each in _MAY_REFUSE):
            raise Refused(str(error)) from error
        error.add_note(f"That was {where}.")
        raise


@dataclass(frozen=True)
class _Saved:
    load: Callable[[Sharded], None]
    state: Mapping[str, Tensor]
    optimizers: list[dict[str, Any]]
    """The reference's and the baseline's, if the library's was saved."""


class _Player:
    def __init__(self, scenario: say.Scenario, world: World, folder: Path | None) -> None:
        self._scenario = scenario
        self._world = world
        self._folder = folder
        self._course = Course()
        self._waiting: list[Pass] = []
        self._saves = 0
        self._peaks: dict[str, float] = {}
        """The largest size of each weight since the reference last took the library's."""
        self._trial = self._start(seed=0)

    def finish(self) -> None:
        __tracebackhide__ = True
        self._trial.check_state()

    def _start(self, seed: int) -> Trial:
        scenario, world = self._scenario, self._world
        model = partial(Tree, scenario.model, scenario.width, scenario.input_grad)
        self._optimizers = Kept(_OPTIMIZERS[scenario.optimizer])
        recipe = world.recipe(
            world.seeded(model, seed),
            scenario.units,
            optimizer=self._optimizers,
            **scenario.options,
        )
        if scenario.tuning is not None:
            world.require(Capability.TUNINGS, *recipe.needs())
            if tunings := world.adapter.tunings(recipe):
                options = replace(recipe.options, tuning=tunings[scenario.tuning % len(tunings)])
                recipe = replace(recipe, options=options)
        return world.trial(recipe)

    def take(self, action: say.Action) -> None:
        __tracebackhide__ = True
        if not self._course.allows(action):
            raise ValueError(f"{as_python(action)} makes no sense at this point of a scenario")
        if self._course.abandons(action):
            self._waiting.clear()
        self._act(action)
        self._course = course = self._course.after(action)
        trial = self._trial
        # Gradients that are derived from a step can be read only just before one.
        if course.summed and not course.unsynced and not isinstance(trial.sharded, GradsFromStep):
            trial.check_grads()
        # In low precision, roundings would otherwise grow from step to step.
        low = self._scenario.precision != "fp32"
        drifts = isinstance(action, say.Step) and (low or self._has_cancelled())
        if drifts or (self._scenario.peek and not course.waiting):
            trial.realign()
            self._peaks.clear()
        for name, size in self._sizes().items():
            self._peaks[name] = max(size, self._peaks.get(name, 0.0))

    def _sizes(self) -> dict[str, float]:
        masters = self._trial.reference.masters
        return {name: float(each.detach().abs().max()) for name, each in masters.items()}

    def _has_cancelled(self) -> bool:
        """Whether steps have taken a whole weight close to zero. It keeps the roundings of its
        larger past, which would then pass for errors in all that it multiplies."""
        return any(size < self._peaks[name] / 4 for name, size in self._sizes().items())

    def _act(self, action: say.Action) -> None:
        __tracebackhide__ = True
        trial = self._trial
        match action:
            case say.Accumulate(sync, skip):
                with contextlib.nullcontext() if sync else trial.no_sync():
                    trial.backward(trial.forward(*trial.batch(), skip=skip))
            case say.Forward(skip):
                self._waiting.append(trial.forward(*trial.batch(), skip=skip))
            case say.Backward(oldest):
                count = 1 if oldest else len(self._waiting)
                trial.backward(*[self._waiting.pop(0) for _ in range(count)])
            case say.Evaluate(inference):
                with torch.inference_mode() if inference else contextlib.nullcontext():
                    evaluate(trial)
            case say.Halve(what):
                self._halve(what)
            case say.Move():
                self._world.require(Capability.ROOT_MODULE)
                trial.sharded.root_module().cpu().to(self._world.device)
            case say.Step(set_to_none):
                trial.check_grads()
                trial.step()
                trial.zero_grad(set_to_none)
            case say.Discard():
                trial.zero_grad()
            case say.Clip(norm):
                trial.clip(_MAX_NORM, float(norm))
            case say.Freeze(unit, thaw):
                trial.set_trainable(unit, thaw)
            case say.Summon():
                self._summon(action)
            case say.Save(kind):
                self._saved = self._save(kind)
            case say.Load(fresh):
                self._load(fresh)

    def _halve(self, what: str) -> None:
        __tracebackhide__ = True
        trial = self._trial
        if what == "rate":
            # Gradients that are derived from a step are divided by the first rate.
            fixed = isinstance(trial.sharded, GradsFromStep) and trial.sharded.rate
            for group in (each for built in self._optimizers.built for each in built.param_groups):
                group["lr"] /= 1 if fixed else 2
            return
        self._world.require(Capability.ROOT_MODULE)
        if what == "gradients":
            for weights in parameters_of(trial):
                halve_gradients(weights)
        else:
            halve_weights(trial)

    def _summon(self, action: say.Summon) -> None:
        __tracebackhide__ = True
        trial, unit = self._trial, action.unit
        edited: Mapping[str, Tensor] = {}
        with self._world.summon(
            trial.sharded, unit=unit, recurse=action.recurse, writeback=action.edit
        ):
            whole = owned(trial.probe.parameters(), unit, [unit])
            if not action.recurse:
                whole = owned(whole, unit, self._scenario.units)
            trial.check_state({**trial.baseline.state(), **copies(whole)})
            if action.edit:
                for weight in whole.values():
                    change = torch.linspace(0.1, 0.3, weight.numel()).view_as(weight)
                    weight.detach().add_(change.to(weight))
                edited = copies(whole)
        trial.expect(edited)

    def _save(self, kind: str) -> _Saved:
        __tracebackhide__ = True
        trial = self._trial
        if kind == "model":
            state = copies(trial.sharded.state_dict())
            trial.check_state(state)
            return _Saved(lambda sharded: sharded.load_state_dict(copies(state)), state, [])
        assert self._folder, "a checkpoint needs a folder"
        self._saves += 1
        checkpoint, folder = WHOLE if kind == "whole" else SHARDED, self._folder / str(self._saves)
        checkpoint.save(trial.sharded, folder)
        self._world.gather(None)
        expected = trial.check_state()
        optimizers = [copy.deepcopy(each.state_dict()) for each in self._plain_optimizers()]
        return _Saved(lambda sharded: checkpoint.load(sharded, folder), expected, optimizers)

    def _load(self, fresh: bool) -> None:
        if fresh:
            self._trial = self._start(seed=1)
        self._saved.load(self._trial.sharded)
        self._trial.expect(self._saved.state)
        for optimizer, state in zip(self._plain_optimizers(), self._saved.optimizers, strict=False):
            optimizer.load_state_dict(copy.deepcopy(state))

    def _plain_optimizers(self) -> list[torch.optim.Optimizer]:
        return list(filter(None, (self._trial.reference.optimizer, self._trial.baseline.optimizer)))
