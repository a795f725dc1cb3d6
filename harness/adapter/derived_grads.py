"""`full_grads` for libraries that do not expose gradients."""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor, nn

from fsdp_conformance.harness.adapter.base import Sharded
from fsdp_conformance.harness.adapter.recipe import Recipe
from fsdp_conformance.harness.signals import Refused


class GradsFromStep(Sharded):
    """Derives gradients from how far a plain SGD step moves the weights.

    Implement `apply_step` in place of `step` and `full_grads`. Reading the gradients takes the
    step early, and the `step` that follows does nothing. Under other optimizers gradients cannot
    be derived, and are judged through the weights alone.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.rate = _plain_sgd_rate(recipe)
        """The learning rate under plain SGD, and None under any other optimizer."""
        self.stepped_early = False
        self._grads: dict[str, Tensor] = {}

    @abstractmethod
    def apply_step(self) -> None:
        """Take one optimizer step."""

    def step(self) -> None:
        if not self.stepped_early:
            self.apply_step()
        self.stepped_early = False

    def full_grads(self) -> dict[str, Tensor]:
        if self.rate is None:
            raise Refused("gradients can be derived from plain SGD only")
        if not self.stepped_early:
            before = self.full_state()
            self.apply_step()
            self.stepped_early = True
            self._grads = {
                name: (before[name] - after) / self.rate
                for name, after in self.full_state().items()
                if after.is_floating_point() and _has_moved(before[name], after)
            }
        return self._grads


def _has_moved(before: Tensor, after: Tensor) -> bool:
    """Packed codes may read as NaN, before and after."""
    return not (torch.equal(before, after) or torch.allclose(before, after, 0, 0, equal_nan=True))


def _plain_sgd_rate(recipe: Recipe) -> float | None:
    optimizer = recipe.optimizer([nn.Parameter(torch.zeros(1, 1))])  # Muon takes only matrices.
    settings = optimizer.defaults
    if type(optimizer) is not torch.optim.SGD or settings["momentum"] or settings["weight_decay"]:
        return None
    return float(settings["lr"])
