"""Judge a library by whole runs of its own loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from fsdp_conformance.harness.adapter.base import Sharded
from fsdp_conformance.harness.adapter.loop import Loop
from fsdp_conformance.harness.adapter.recipe import OptimizerFactory, Recipe
from fsdp_conformance.harness.probes.model import ModelProbe
from fsdp_conformance.harness.signals import HarnessError
from fsdp_conformance.harness.testing.compare import precondition
from fsdp_conformance.harness.testing.trial import Trial, default_loss

if TYPE_CHECKING:
    from fsdp_conformance.harness.testing.world import World


class _OutOfReach(Sharded):
    """Stands where a `Trial` expects the library, of which a loop shows only the result."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise HarnessError("a loop has no single calls to compare")

    forward = backward = step = zero_grad = train = full_state = full_grads = _refuse


class LoopTrial:
    """`Adapter.fit` beside the float64 reference. Every method is collective."""

    def __init__(self, world: World, recipe: Recipe) -> None:
        world.require(*Loop(batches=(), loss=default_loss).needs(recipe))
        self.recipe = recipe
        self._world = world
        precision, stored = recipe.options.precision, recipe.options.true_precision
        self._dtype = stored or (precision and precision.param)
        expected = world.bundled(recipe)
        if stored:
            expected = replace(expected, model=lambda: recipe.model().to(stored))
        self._plain = Trial(world, expected, _OutOfReach(), ModelProbe(nn.Module()))
        if stored:
            self._plain.computes_in(stored)

    def batches(self, count: int) -> list[tuple[Tensor, ...]]:
        """This rank's next ones, as the library takes them."""
        return [
            tuple(each.detach().to(self.recipe.device, self._dtype) for each in self._plain.batch())
            for _ in range(count)
        ]

    def loop(self, batches: Sequence[tuple[Tensor, ...]], **more: Any) -> Loop:
        """`more` are its further fields."""
        factor = self._plain.loss_factor
        return Loop(batches=batches, loss=lambda output: default_loss(output) * factor, **more)

    def fit(self, loop: Loop, probe: OptimizerFactory | None = None) -> Mapping[str, Tensor]:
        """Run a loop, have the reference follow it, and compare and return the library's state.

        `probe` builds the library's optimizer in the recipe's place, to watch it."""
        __tracebackhide__ = True
        state = self._world.fit(
            replace(self.recipe, optimizer=probe or self.recipe.optimizer), loop
        )
        for number, batch in enumerate(loop.batches, 1):
            losses = [loop.loss(side.model(*side.place(batch))) for side in self._sides()]
            self._plain.backward_reference([each / loop.accumulate for each in losses])
            if number % loop.accumulate == 0:
                self._clip(loop)
                self._plain.step_reference()
                self._plain.zero_reference()
        return self._plain.check_state(state)

    def _sides(self) -> list[Any]:
        return [self._plain.reference, self._plain.baseline]

    def _clip(self, loop: Loop) -> None:
        for side in self._sides():
            if loop.max_norm:
                norm = side.clip(loop.max_norm, 2.0)
                precondition(norm > 1.5 * loop.max_norm, "clipping changes the gradients")
            if loop.max_value:
                sizes = torch.cat([each.abs().flatten() for each in side.grads().values()])
                clipped = float((sizes > loop.max_value).double().mean())
                precondition(0.05 < clipped < 0.95, "some elements are clipped and some are not")
                nn.utils.clip_grad_value_(side.masters.values(), loop.max_value)
