"""The factors that training clauses run under, and the steps that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness import Pass, Trial, World, adam, adamw, momentum, sgd
from fsdp_conformance.models import Dense
from fsdp_conformance.models.scales import Scales
from fsdp_conformance.suites._cases import cases, total

OPTIMIZERS = {"sgd": sgd, "momentum": momentum, "adam": adam, "adamw": adamw}

each_part = cases("part", root="stem", inner="inner")
"""For `Scales`: a part that the root manages, and one that is a unit."""


def exact_trial(
    world: World, model: Callable[[int], nn.Module] = Scales, watch: bool = False, **arguments: Any
) -> Trial:
    """A trial of a kind of `Scales`, without any tolerance. `arguments` go to the recipe."""
    arguments = {"units": Scales.UNITS, **arguments}
    divisor = 1 if world.adapter.gradient_reduction == "sum" else world.size
    trial = world.trial(world.recipe(lambda: model(divisor), **arguments), watch=watch, exact=True)
    trial.loss_factor = 1  # Inputs that nothing will divide are smaller instead.
    return trial


def rounds_masters(world: World, **options: Any) -> bool:
    """Collective: whether the library takes its masters from cast weights.

    A clause that looks for a cast before any step needs weights that a cast would change. It gives
    them to every library that keeps them, and leaves the others to `precision.master_weights`."""
    recipe = replace(world, rounds_weights=False).recipe(Dense, **options)
    state = world.shard(recipe).full_state()
    return any(world.gather(not state["weight"].equal(recipe.model().get_parameter("weight"))))


def exact_steps(trial: Trial, steps: int = 2) -> None:
    """`Trial.train` for `exact_trial`."""
    __tracebackhide__ = True
    for _ in range(steps):
        trial.backward(trial.forward(), loss=total)
        trial.finish_step()
    trial.check_state()


def end_step(trial: Trial) -> None:
    """`Trial.finish_step`, fit for any precision. In fp32 it does not read the state, which could
    refresh a library's stale copy."""
    __tracebackhide__ = True
    trial.finish_step()
    if trial.recipe.options.precision:
        trial.realign()


def step_by(trial: Trial, forward: Callable[[], Pass]) -> None:
    __tracebackhide__ = True
    trial.backward(forward())
    end_step(trial)


def train_by(trial: Trial, forward: Callable[[], Pass], steps: int = 2) -> None:
    """`Trial.train` with another forward, and fit for any precision."""
    __tracebackhide__ = True
    for _ in range(steps):
        step_by(trial, forward)
    trial.check_state()


def modules_of(trial: Trial) -> list[dict[str, Any]]:
    """The library's, the reference's and the baseline's modules, by their original paths."""
    plain = [dict(side.model.named_modules()) for side in (trial.reference, trial.baseline)]
    return [trial.probe.modules, *plain]


def parameters_of(trial: Trial) -> list[list[Tensor]]:
    """Those that the library's, the reference's and the baseline's optimizers step."""
    plain = [side.masters.values() for side in (trial.reference, trial.baseline)]
    return [list(each) for each in (trial.sharded.root_module().parameters(), *plain)]


def halve_gradients(weights: Iterable[Tensor]) -> None:
    for grad in (weight.grad for weight in weights if weight.grad is not None):
        grad.mul_(0.5)


@torch.no_grad()
def halve_in_place(root: nn.Module) -> None:
    for weight in root.parameters():
        weight.mul_(0.5)


def halve_weights(trial: Trial, edit: Callable[[Any], object] = halve_in_place) -> None:
    """`edit` does it to the library's root module, and the plain models follow."""
    __tracebackhide__ = True
    state = trial.check_state()
    edit(trial.sharded.root_module())
    trial.expect({name: state[name] / 2 for name in trial.reference.masters})


def train_with(trial: Trial, keyword: str, values: Iterable[object]) -> None:
    """`Trial.train`, with one step for each value of a keyword argument of the model."""
    __tracebackhide__ = True
    for value in values:
        trial.backward(trial.forward(*trial.batch(), **{keyword: value}))
        trial.finish_step()
    trial.check_state()


def evaluate(trial: Trial) -> None:
    """One compared forward, in evaluation mode and without gradients."""
    __tracebackhide__ = True
    trial.set_mode(False)
    with torch.no_grad():
        trial.forward()
    trial.set_mode(True)


def partly_frozen_trial(
    world: World, model: Callable[[], nn.Module], units: Sequence[str], **arguments: Any
) -> Trial:
    """Under mixed precision, frozen weights may be kept in bf16 here. That is left to
    `precision.frozen_weights`."""
    low = bool(arguments.get("precision"))
    trial = world.trial(world.recipe(rounded(model) if low else model, units, **arguments))
    trial.frozen_dtypes = not low
    return trial


def rounded(factory: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    """`factory`, with values that bf16 holds."""
    return lambda: factory().bfloat16().float()


def on_meta(factory: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        with torch.device("meta"):
            return factory()

    return build


def frozen(factory: Callable[[], nn.Module], paths: Iterable[str]) -> Callable[[], nn.Module]:
    """`factory`, with the parameters at or below `paths` requiring no gradient."""
    prefixes = tuple(f"{path}." for path in paths)

    def build() -> nn.Module:
        model = factory()
        for name, weight in model.named_parameters():
            weight.requires_grad_(not f"{name}.".startswith(prefixes))
        return model

    return build
