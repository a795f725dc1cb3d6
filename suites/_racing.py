"""Programs that look at nothing until they are over, and the search for races in them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness import (
    Capability,
    ModelProbe,
    Sharded,
    World,
    adam,
    assert_same_tensors,
    expose_races,
    precondition,
)
from fsdp_conformance.models.stack import Stack
from fsdp_conformance.suites._cases import total
from fsdp_conformance.suites._training import frozen

DEPTH, WIDTH = 4, 13


def stack(checkpointed: bool, width: int) -> nn.Module:
    # The root computes something after the last unit, so that the two do not share an output.
    return Stack(DEPTH, width, checkpointed=checkpointed).append(nn.Tanh())


class Loop:
    """A sharded stack, its inputs, and the tensors that a program has kept."""

    def __init__(
        self,
        world: World,
        freeze: bool = False,
        checkpointed: bool = False,
        width: int = WIDTH,
        in_backward: bool = False,
        prepare: Callable[[Any], nn.Module] = lambda model: model,
        **more: Any,
    ) -> None:
        build = frozen(lambda: stack(checkpointed, width), ["2"] * freeze)
        plain = world.seeded(lambda: prepare(build()))()
        self.probe = ModelProbe(plain)
        recipe = world.recipe(lambda: plain, Stack.units(DEPTH), optimizer=adam, **more)
        precision = recipe.options.precision
        inputs = torch.randn(12, 3, width, generator=world.generator())
        self._inputs = iter(inputs.to(world.device, precision.param if precision else None))
        self.model: Sharded = world.shard(recipe)
        self.kept: list[Tensor] = []
        self._in_backward = in_backward
        if in_backward:
            self.model.step_in_backward()

    def forward(self) -> Tensor:
        output: Tensor = self.model.forward(next(self._inputs))
        self.kept.append(output.detach().clone())
        return output

    def backward(self) -> None:
        self.model.backward(total(self.forward()))

    def step(self) -> None:
        self.backward()
        if not self._in_backward:
            self.model.step()
            self.model.zero_grad()

    def results(self) -> dict[str, Tensor]:
        kept = {f"tensor {index}": each.cpu() for index, each in enumerate(self.kept)}
        return self.model.full_state() | kept


def assert_race_free(world: World, program: Callable[[Loop], None], **more: Any) -> None:
    """Collective: `program`, between two plain steps, has no race, and the same results however
    the device's timing is disturbed."""
    __tracebackhide__ = True

    def run() -> Loop:
        loop = Loop(world, **more)
        loop.step()
        program(loop)
        loop.step()
        return loop

    assert_no_race(world, lambda: run().results, compiled="compile" in more)


def assert_no_race(
    world: World, run: Callable[[], Callable[[], Mapping[str, Tensor]]], compiled: bool = False
) -> None:
    """Collective: the same for any program. `run` returns what reads its results."""
    __tracebackhide__ = True
    in_modules = not (compiled or world.supports(Capability.ONLY_COMPILED))
    with expose_races(world.device, world.seed + world.rank, in_modules=in_modules) as check:
        disturbed = run()
    if check is None:
        assert_same_tensors(disturbed(), run()(), "delays changed the results")
    else:
        precondition(bool(check.operations), "the checker saw the device's work")
