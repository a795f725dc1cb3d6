"""The two classes that an adapter implements.

Abstract methods are required. Every other method belongs to a capability, and is called only if
the adapter declares it. An adapter translates; it never repairs or emulates.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness.adapter.capabilities import Capability, Situation, Wording
from fsdp_conformance.harness.adapter.recipe import Recipe, Summon, Wrapping


def _missing(owner: object, method: str, capability: Capability) -> NotImplementedError:
    return NotImplementedError(
        f"{type(owner).__name__} lacks {method}(), which the capability '{capability}' needs"
    )


class Sharded(ABC):
    """A sharded model with its optimizer, on one rank. All ranks make the same calls."""

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add the gradients of `loss`, averaged over the ranks, to those held."""

    @abstractmethod
    def step(self) -> None:
        """Take one optimizer step."""

    @abstractmethod
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients."""

    @abstractmethod
    def train(self, mode: bool = True) -> None:
        """Switch between training and evaluation."""

    @abstractmethod
    def full_state(self) -> dict[str, Tensor]:
        """Collective: CPU copies of what the plain model's `state_dict` would hold.

        Every rank gets them, under the original names and in master precision.
        """

    @abstractmethod
    def full_grads(self) -> dict[str, Tensor]:
        """Collective: CPU copies of the whole gradients that the optimizer is about to use.

        Names and precision are as for `full_state`. A parameter without a gradient is left out.
        `GradsFromStep` offers this for libraries that do not expose gradients.
        """

    def close(self) -> None:  # noqa: B027 - most libraries have nothing to release
        """Release what garbage collection would not. Called once, after a case that passed."""

    def summon(self, request: Summon) -> AbstractContextManager[object]:
        """Collective: a context in which the model's own modules hold whole parameters."""
        raise _missing(self, "summon", Capability.SUMMON)

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> list[tuple[str, Tensor]]:
        """What the library's root object answers, with the names left as it gives them."""
        raise _missing(self, "named_parameters", Capability.SUMMON_NAMES)

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> list[tuple[str, Tensor]]:
        """What the library's root object answers, with the names left as it gives them."""
        raise _missing(self, "named_buffers", Capability.SUMMON_NAMES)

    def local_parameters(self, unit: str = "") -> list[Tensor]:
        """The tensors that this rank holds now for the parameters that a unit manages.

        They are the library's own, in order: shards at rest, whole in a summon. Nested units and
        ignored modules are left out. Raises `KeyError` if the path is no unit. Not collective.
        """
        raise _missing(self, "local_parameters", Capability.LOCAL_PARAMETERS)

    def state_dict(self) -> dict[str, Any]:
        """Collective: the library's own full state dict, neither copied nor renamed."""
        raise _missing(self, "state_dict", Capability.STATE_DICT)


class Adapter(ABC):
    """One sharding library. It is built without arguments, and holds nothing between cases."""

    name: str = ""
    """The name in reports; by default the class's."""
    version: str = "unknown"
    """The library's version, which known deviations are matched against."""
    capabilities: AbstractSet[Capability] = frozenset()
    wording: Mapping[Situation, Wording] = {}
    """How the library words its refusals and warnings."""
    deviations: Path | str | None = None
    """A file of known deviations that comes with the adapter."""

    def shims(self, device_type: str) -> Sequence[str]:
        """Each shim or non-default setting used on this type of device, for the report."""
        return ()

    @abstractmethod
    def shard(self, recipe: Recipe) -> Sharded:
        """Collective: build the model, shard it on `recipe.device` and build its optimizer."""

    def wrap(self, module: nn.Module, wrapping: Wrapping) -> nn.Module:
        """Collective: make `module` a unit, and return what takes its place in its parent."""
        raise _missing(self, "wrap", Capability.WRAP)

    def manage(self, root: nn.Module, recipe: Recipe) -> Sharded:
        """Build the optimizer for a model that was wrapped by hand, in place of `recipe.model`."""
        raise _missing(self, "manage", Capability.WRAP)


ADAPTER_METHODS: Mapping[Capability, tuple[str, ...]] = {Capability.WRAP: ("wrap", "manage")}
SHARDED_METHODS: Mapping[Capability, tuple[str, ...]] = {
    Capability.SUMMON: ("summon",),
    Capability.SUMMON_NAMES: ("named_parameters", "named_buffers"),
    Capability.LOCAL_PARAMETERS: ("local_parameters",),
    Capability.STATE_DICT: ("state_dict",),
}


class ShardedModule(Sharded):
    """The usual training loop, for libraries that hand back a module and let the user step."""

    def __init__(self, module: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self.module = module
        self._optimizer = optimizer

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        if self._optimizer is None:
            raise RuntimeError("the model has no parameters, so it has no optimizer")
        return self._optimizer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self) -> None:
        self.optimizer.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none=set_to_none)

    def train(self, mode: bool = True) -> None:
        self.module.train(mode)
