"""Record the collectives of a stack's step, and bound their bytes by formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from fsdp_conformance.harness import Collective, Sharded, World, adam, record_collectives
from fsdp_conformance.models.stack import Stack
from fsdp_conformance.suites._bounds import WIRE_SLACK, width_to_send
from fsdp_conformance.suites._cases import Plan, no_plan, total
from fsdp_conformance.suites._training import frozen
from fsdp_conformance.suites._wire import WEIGHTS, require_visible

DEPTH = 5

Kind = Callable[[int, int], nn.Module]


def model_bytes(world: World) -> int:
    width = width_to_send(world.size)
    return 4 * DEPTH * width * (width + 1)


class Run:
    """A stack that has taken a step already, since a library may check things in its first."""

    def __init__(
        self,
        world: World,
        freeze: Sequence[str] = (),
        kind: Kind = Stack,
        plan: Plan = no_plan,
        **more: Any,
    ) -> None:
        self.width = width = width_to_send(world.size)
        build = frozen(lambda: kind(DEPTH, width), freeze)
        recipe = world.recipe(build, Stack.units(DEPTH), optimizer=adam, **plan(DEPTH), **more)
        self.model: Sharded = world.shard(recipe)
        precision = recipe.options.precision
        dtype = precision.param if precision else None
        self.x = torch.ones(1, width, device=world.device, dtype=dtype)
        fixed, layer = len(freeze), width * (width + 1)
        require_visible(world, self.step(), (DEPTH - fixed) * layer, fixed * layer, **more)

    def backward(self) -> list[Collective]:
        with record_collectives() as wire:
            self.model.backward(total(self.model.forward(self.x)))
        return wire

    def step(self) -> list[Collective]:
        with record_collectives() as wire:
            self.backward()
            self.model.step()
            self.model.zero_grad()
        return wire


def assert_moves(world: World, wire: Sequence[Collective], **bounds: tuple[float, float]) -> None:
    """The gathered and the reduced bytes lie within these multiples of the model's. What is sent
    in any other way counts against their sum."""
    __tracebackhide__ = True
    model = model_bytes(world)
    calls = [each for each in wire if len(each.ranks) != 1]
    moved = {
        kind: sum(weights.get(each.op, 0) * each.nbytes for each in calls) / model
        for kind, weights in WEIGHTS.items()
    }
    known = {"recv", *WEIGHTS["gathered"], *WEIGHTS["reduced"]}
    other = sum(each.nbytes for each in calls if each.op not in known) / model
    for kind, (least, most) in bounds.items():
        if not least - WIRE_SLACK - other <= moved[kind] <= most + WIRE_SLACK:
            wanted = f"{least:g}" if least == most else f"from {least:g} to {most:g}"
            raise AssertionError(f"{moved[kind]:.2f}× the model is {kind}, and must be {wanted}")
    room = sum(most - moved[kind] for kind, (_, most) in bounds.items())
    assert other <= max(room, 0) + WIRE_SLACK, f"{other:.2f}× the model is sent in other ways"
