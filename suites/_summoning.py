"""Set-ups and checks that the summon clauses share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness import (
    Capability,
    Situation,
    Trial,
    World,
    assert_same_tensors,
)
from fsdp_conformance.models import Nested
from fsdp_conformance.suites._cases import Arguments
from fsdp_conformance.suites._checks import (
    CPU,
    assert_device,
    assert_dtype,
    copies,
    weights,
)
from fsdp_conformance.suites._training import rounds_masters
from fsdp_conformance.suites._units import owned

IDLE = "head"
"""The unit that has yet to run during forward, and is done during backward."""


def nested(world: World, steps: int = 0, **options: Any) -> Trial:
    """The nested model after `steps` steps. With none, the library has not run it yet."""
    if options.get("precision") and not steps:
        world.rounds_weights = rounds_masters(world, **options)
    trial = world.trial(world.recipe(Nested, Nested.UNITS, **options), watch=True)
    if steps:
        trial.train(steps)
    return trial


def shown_dtype(world: World, trial: Trial) -> torch.dtype:
    """That of the parameters in a summon."""
    precision = trial.recipe.options.precision
    low = precision.param if precision and world.supports(Capability.SUMMON_COMPUTE_COPY) else None
    return low or torch.float32


def masters_behind(world: World, trial: Trial) -> dict[str, Tensor]:
    """Collective: the master weights, if a summon does not show them. Reading them needlessly
    could refresh a library's stale copy."""
    return {} if shown_dtype(world, trial) == torch.float32 else weights(trial)


def edit(trial: Trial, unit: str) -> dict[str, Tensor]:
    """Inside a summon: change each element of `unit` by its own amount, on all ranks alike."""
    parameters = owned(trial.probe.parameters(), unit, Nested.UNITS)
    for weight in parameters.values():
        weight.detach().add_(torch.linspace(0.1, 0.3, weight.numel()).view_as(weight).to(weight))
    return copies(parameters)


def shown_whole(trial: Trial) -> set[str]:
    """The parameters that their modules hold as ordinary whole tensors, with memory behind them."""
    return {
        name
        for name, each in trial.probe.parameters().items()
        if type(each) in (Tensor, nn.Parameter)
        and each.shape == trial.reference.masters[name].shape
        and each.untyped_storage().nbytes()
    }


def assert_within_scope(world: World, names: set[str]) -> None:
    """`names` are outside a summon's scope, and it has made them whole. One rank shards nothing."""
    __tracebackhide__ = True
    if names and world.size > 1:
        raise AssertionError(f"outside the summon's scope, {sorted(names)} have become whole")


def assert_summoned(world: World, trial: Trial, destination: Arguments) -> Mapping[str, Tensor]:
    """Inside a summon: check dtypes and devices, and copy the parameters if this rank gets them."""
    __tracebackhide__ = True
    if destination.get("rank0_only") and world.rank != 0:
        return {}
    parameters = trial.probe.parameters()
    values = copies(parameters)
    device = CPU if destination.get("offload_to_cpu") else world.device
    assert_device(parameters, device, "summoned parameters")
    assert_dtype(parameters, shown_dtype(world, trial), "summoned parameters")
    return values


def assert_were_weights(world: World, summoned: Mapping[str, Tensor], trial: Trial) -> None:
    """Collective: what was copied in a summon is exactly the model's weights."""
    __tracebackhide__ = True
    expected = {name: each.to(shown_dtype(world, trial)) for name, each in weights(trial).items()}
    assert_same_tensors(summoned, {name: expected[name] for name in summoned}, "in the summon")


def attempt(
    world: World, trial: Trial, situation: Situation, log: list[bool]
) -> Callable[..., None]:
    """A hook that requires a summon to be refused, or else to work, and logs that it ran."""

    def hook(*_: object) -> None:
        log.append(True)
        if not world.supports(Capability.SUMMON_IN_PASS):
            with world.refuses(situation), world.summon(trial.sharded):
                pass
        else:
            with world.summon(trial.sharded, unit=IDLE):
                shown = copies(owned(trial.probe.parameters(), IDLE, Nested.UNITS))
            trial.check_state({**trial.baseline.state(), **shown})

    return hook


def assert_same_listing(trial: Trial, prefix: str, recurse: bool) -> None:
    """Inside a summon: the library lists parameters and buffers as the plain model does."""
    __tracebackhide__ = True
    for method in ("named_parameters", "named_buffers"):
        actual = getattr(trial.sharded, method)(prefix, recurse)
        plain = dict(getattr(trial.reference.model, method)(prefix, recurse))
        if (names := [name for name, _ in actual]) != list(plain):
            raise AssertionError(f"{method} must list {list(plain)}, but lists {names}")
        assert_same_tensors(dict(actual), plain, method)
