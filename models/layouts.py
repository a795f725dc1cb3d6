"""Models whose parameters are awkward to divide: tied, tiny, absent, or different on each rank."""

from __future__ import annotations

import torch
from torch import Generator, Tensor, nn

from fsdp_conformance.models.dense import ROWS, Dense, Parameterless


class Chain(nn.Sequential):
    """Layers in a row, named by their positions."""

    def __init__(self, features: int, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.features = features

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randn(ROWS, self.features, generator=generator).requires_grad_(),)


class Wide(Chain):
    """Equal layers whose parameters dwarf their padding, buffers and activations."""

    UNITS = tuple(str(index) for index in range(1, 9))

    def __init__(self, width: int = 95) -> None:
        super().__init__(width, *(Dense(width, width) for _ in range(9)))


class Gaps(Chain):
    """Among its units, "1" has only a buffer, "2" only another unit, and "3" nothing at all."""

    UNITS = ("1", "2", "2.0", "3")

    def __init__(self) -> None:
        super().__init__(7, Dense(7, 5), Parameterless(), nn.Sequential(Dense(5, 3)), nn.Tanh())


class Gain(nn.Module):
    """Multiplies by one parameter of the given shape."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(shape) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.weight).tanh()


class Tiny(Chain):
    """Its units have one element, one row, and three elements in two parameters."""

    UNITS = ("1", "2", "3")

    def __init__(self) -> None:
        super().__init__(2, Gain(1), Gain(1), Gain(1, 2), Dense(2, 1))


class Tied(Chain):
    """In the block "1", the first and the last layer have one weight, or are one module."""

    def __init__(self, whole_module: bool = False) -> None:
        first = Dense(5, 5)
        last = first if whole_module else Dense(5, 5)
        last.weight = first.weight
        super().__init__(7, Dense(7, 5), nn.Sequential(first, Dense(5, 5), last), Dense(5, 3))


class Aliased(Dense):
    """Holds its weight under a second name, and uses both."""

    def __init__(self) -> None:
        super().__init__(5, 5)
        self.alias = self.weight

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x @ self.alias)


class Experts(nn.Module):
    """Shared layers around an expert, whose width and weights depend on `index`."""

    UNITS = ("block", "block.expert", "head")

    def __init__(self, index: int) -> None:
        super().__init__()
        self.stem = Dense(7, 5)
        self.block = nn.Sequential()
        self.block.add_module("router", Dense(5, 5))
        self.head = Dense(5, 3)
        # Drawn last, so that the shared weights do not depend on the index.
        self.block.add_module("expert", nn.Sequential(Dense(5, 3 + index), Dense(3 + index, 5)))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.head(self.block(self.stem(x)))
        return y

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randn(ROWS, 7, generator=generator).requires_grad_(),)
