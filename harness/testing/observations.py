"""Note the circumstances of a case as it runs, so that failures can be told apart by them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fsdp_conformance.harness.adapter.base import Sharded
from fsdp_conformance.harness.adapter.capabilities import Capability
from fsdp_conformance.harness.adapter.recipe import Recipe
from fsdp_conformance.harness.spec.circumstances import Circumstance

Listener = Callable[[list[Circumstance], list[str]], None]
_LOADS = (
    "load_state_dict",
    "load_from_rank0",
    "load_optimizer_state",
    "load_shards",
    "load_partial_state",
    "load_whole",
)


class Observations:
    """`listener` hears of each new one at once, since the rank may never end the case."""

    def __init__(self, listener: Listener = lambda circumstances, capabilities: None) -> None:
        self._listener = listener
        self.circumstances: set[Circumstance] = set()
        self._capabilities: set[Capability] = set()

    def note(self, conditions: Mapping[Circumstance, object]) -> None:
        if new := {each for each, holds in conditions.items() if holds} - self.circumstances:
            self.circumstances |= new
            self._listener(sorted(new), [])

    def note_capabilities(self, capabilities: Iterable[Capability]) -> None:
        if new := set(capabilities) - self._capabilities:
            self._capabilities |= new
            self._listener([], sorted(map(str, new)))

    def note_model(self, model: nn.Module, recipe: Recipe) -> None:
        weights = [each for _, each in model.named_parameters(remove_duplicate=False)]
        dtype = recipe.options.precision and recipe.options.precision.param
        ranks = recipe.group.size()
        self.note(
            {
                Circumstance.FROZEN: not all(each.requires_grad for each in weights),
                Circumstance.TIED: len(set(map(id, weights))) < len(weights),
                Circumstance.SMALL_PARAMETER: any((*w.shape, 1)[0] < ranks for w in weights),
                Circumstance.BATCH_NORM: any(isinstance(m, _BatchNorm) for m in model.modules()),
                Circumstance.ROOT_ONLY: recipe.units == (),
                Circumstance.FP16: dtype == torch.float16,
                Circumstance.BF16: dtype == torch.bfloat16,
            }
        )

    def note_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        settings, is_adam = optimizer.defaults, "betas" in optimizer.defaults
        self.note(
            {
                Circumstance.ADAM: is_adam,
                Circumstance.OPTIMIZER_STATE: is_adam or settings.get("momentum"),
                Circumstance.WEIGHT_DECAY: settings.get("weight_decay"),
            }
        )

    def watch_loads(self, sharded: Sharded) -> None:
        """Until `stop_watching`. Tests call these methods themselves, with no harness between."""
        for name in _LOADS:
            if hasattr(sharded, name):
                vars(sharded)[name] = self._noting(getattr(sharded, name))

    def _noting(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(load)
        def noted(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            self.note({Circumstance.LOADING: True})
            return load(*args, **kwargs)

        return noted

    @staticmethod
    def stop_watching(sharded: Sharded) -> None:
        """So that the model is freed without the garbage collector."""
        for name in _LOADS:
            vars(sharded).pop(name, None)
