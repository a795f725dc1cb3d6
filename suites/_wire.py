"""Tell a library that does not communicate from one whose traffic the log cannot see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fsdp_conformance.harness import Collective, NotRun, World, sgd
from fsdp_conformance.models.stack import Stack
from fsdp_conformance.suites._bounds import width_to_divide
from fsdp_conformance.suites._cases import total
from fsdp_conformance.suites._stepping import StepProbe

WEIGHTS = {
    "gathered": {"all_gather": 1, "broadcast": 1},
    "reduced": {"reduce_scatter": 1, "reduce": 1, "all_reduce": 2},
}


def require_visible(
    world: World, wire: Sequence[Collective], elements: int, frozen: int = 0, **more: Any
) -> None:
    """Collective: end the case as `not-run` if a step's data travels around `torch.distributed`.

    `wire` is the log of a step that trained so many `elements` beside some `frozen` ones, and
    `more` goes to the recipe.
    """
    least = {"gathered": elements + frozen, "reduced": elements}
    unseen = {
        kind: 10 * sum(each.numel for each in wire if each.op not in WEIGHTS[other]) < least[kind]
        for kind, other in (("gathered", "reduced"), ("reduced", "gathered"))
    }
    ranks = world.gather(unseen)
    suspects = [kind for kind in unseen if all(each[kind] for each in ranks)]
    if suspects and (moved := sorted(_travels(world, **more).intersection(suspects))):
        raise NotRun(
            f"what is {' and '.join(moved)} reaches the other ranks without torch.distributed's "
            "operators, so it cannot be counted"
        )


def _travels(world: World, **more: Any) -> set[str]:
    """Collective: the kinds of traffic that a step's results prove, when only rank 0 has a loss."""
    width, probe = width_to_divide(world.size), StepProbe(sgd)
    recipe = world.recipe(lambda: Stack(2, width), Stack.units(2), optimizer=probe, **more)
    model, precision = world.shard(recipe), recipe.options.precision
    x = torch.ones(1, width, device=world.device, dtype=precision.param if precision else None)
    outputs = []
    for _ in range(2):
        outputs.append(model.forward(x))
        model.backward(total(outputs[-1]) * (world.rank == 0))
        model.step()
        model.zero_grad()
    held = probe.take()
    before, after = (world.stack(each.float()) for each in outputs)
    divided = len(held["weight"]) < 2 * width * (width + 1)
    proofs = {
        "gathered": divided and not before.equal(after) and bool((after == after[0]).all()),
        "reduced": "grad" in held and bool(held["grad"].any()),
    }
    ranks = world.gather(proofs)
    return {kind for kind in proofs if all(each[kind] for each in ranks)}
