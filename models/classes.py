"""Modules of five features whose classes are unusual. Each is meant to be a unit itself."""

from __future__ import annotations

from abc import ABC
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from fsdp_conformance.models.dense import Dense

T = TypeVar("T")


class Listed(nn.ModuleList):
    """A container with a forward of its own."""

    def __init__(self) -> None:
        super().__init__([Dense(5, 5), Dense(5, 5)])

    def forward(self, x: Tensor) -> Any:
        return self[0](self[-1](x))


class Keyed(nn.ModuleDict):
    def __init__(self) -> None:
        super().__init__({"first": Dense(5, 5), "second": Dense(5, 5)})

    def forward(self, x: Tensor) -> Any:
        return self["second"](self["first"](x))


class Sliced(nn.Sequential):
    """Its forward makes a new module of its own class."""

    def forward(self, input: Tensor) -> Any:
        return self[0](input) if len(self) == 1 else self[1:](self[0](input))


def sliced() -> nn.Module:
    return Sliced(Dense(5, 5), Dense(5, 5))


class Typed(Dense, ABC, Generic[T]):
    """It has a metaclass and further bases, and is false as a truth value."""

    def __init__(self) -> None:
        super().__init__(5, 5)

    def __len__(self) -> int:
        return 0
