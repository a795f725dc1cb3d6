"""Layers whose forward is a function that is handed to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fsdp_conformance.models.dense import Dense

Script = Callable[..., Any]
"""Takes the module, and then the arguments of its forward."""


class Scripted(Dense):
    def __init__(self, script: Script) -> None:
        super().__init__(5, 5)
        self.script = script

    def layer(self, x: Tensor) -> Tensor:
        """What it does with its own parameters."""
        return super().forward(x)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.script(self, *args, **kwargs)


def chain(root: Caller, x: Tensor) -> Any:
    return root.b(root.a(root.layer(x)))


class Caller(Scripted):
    """A root with a layer of its own, and two units that share a script."""

    UNITS = ("a", "b")

    def __init__(self, root: Script = chain, unit: Script = Scripted.layer) -> None:
        super().__init__(root)
        self.a = Scripted(unit)
        self.b = Scripted(unit)

    def encode(self, x: Tensor) -> Any:
        """Another way in than `forward`."""
        return self.a(self.b(self.layer(x)))
