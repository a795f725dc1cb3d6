"""A whole run of training, for a library that has a loop of its own or calls that shape one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fsdp_conformance.harness.adapter.capabilities import Capability
from fsdp_conformance.harness.adapter.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Loop:
    """What `Adapter.fit` is to do with a recipe."""

    batches: Sequence[tuple[Tensor, ...]]
    """This rank's, in order and on its device. Each holds the arguments of one forward."""
    loss: Callable[[Any], Tensor]
    """Takes the model's output."""
    accumulate: int = 1
    """The batches of one step, which follows the mean of their losses."""
    max_norm: float | None = None
    """Before each step, clip the gradients to this 2-norm over all of them."""
    max_value: float | None = None
    """Before each step, clip each element of the gradients to this size."""
    resume_from: Path | None = None
    """First load the model and the optimizer from what `save_to` has left there."""
    save_to: Path | None = None
    """At the end, write a checkpoint into this folder: whole if `Recipe.whole_checkpoint` says so,
    and otherwise sharded."""

    def needs(self, recipe: Recipe) -> set[Capability]:
        wanted = {
            Capability.FIT: True,
            Capability.CLIP: self.max_norm,
            Capability.CLIP_VALUE: self.max_value,
            Capability.SHARDED_CHECKPOINT: (self.resume_from or self.save_to)
            and not recipe.whole_checkpoint,
            Capability.WHOLE_CHECKPOINT: (self.resume_from or self.save_to)
            and recipe.whole_checkpoint,
        }
        return {each for each, asked in wanted.items() if asked} | recipe.needs()
