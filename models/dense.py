"""Small models of linear layers.

Sizes are odd, so that shards are padded or uneven. Activations are smooth, so that a rounding
error stays a rounding error. Every tensor is random, so that a misplaced element shows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Generator, Tensor, nn

ROWS = 3


def _rows(features: int, generator: Generator) -> Tensor:
    return torch.randn(ROWS, features, generator=generator).requires_grad_()


class Dense(nn.Module):
    """A linear layer and a tanh, with a buffer of each kind: saved, unsaved and integer."""

    gain: Tensor
    shift: Tensor
    serial: Tensor

    def __init__(self, inputs: int = 5, outputs: int = 7) -> None:
        super().__init__()
        self.inputs = inputs
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs))
        self.register_buffer("gain", torch.empty(outputs))
        self.register_buffer("shift", torch.empty(outputs), persistent=False)
        self.register_buffer("serial", torch.empty((), dtype=torch.int64))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (3 / self.inputs) ** 0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.uniform_(self.bias, -0.3, 0.3)
        nn.init.uniform_(self.gain, 0.75, 1.25)
        nn.init.uniform_(self.shift, -0.2, 0.2)
        # Too many digits for a float32, so that a cast on the way shows.
        self.serial.random_(2**40, 2**41)

    def forward(self, x: Tensor) -> Tensor:
        y = nn.functional.linear(x, self.weight, self.bias).tanh()
        return y * self.gain.to(y.dtype) + self.shift.to(y.dtype)

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (_rows(self.inputs, generator),)


class Stage(nn.Module):
    """Two layers from 7 features to 5, and a parameter of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.empty(5))
        self.entry = Dense(7, 6)
        self.core = Dense(6, 5)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.gate, 0.75, 1.25)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.core(self.entry(x))
        return y * self.gate


class Nested(nn.Module):
    """A root with tensors of its own, a unit inside a unit, and a sibling unit.

    With `UNITS`, the root manages 49 elements, `inner` 53, `inner.core` 35 and `head` 18.
    """

    UNITS = ("inner", "inner.core", "head")
    offset: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.empty(7))
        self.register_buffer("offset", torch.empty(3))
        self.stem = Dense(5, 7)
        self.inner = Stage()
        self.head = Dense(5, 3)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.gate, 0.75, 1.25)
        nn.init.uniform_(self.offset, -0.2, 0.2)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.head(self.inner(self.stem(x) * self.gate))
        return y + self.offset.to(y.dtype)

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (_rows(5, generator),)


class Hollow(nn.Module):
    """A root without tensors of its own: with `UNITS`, every parameter lies in an inner unit."""

    UNITS = ("inner", "inner.core", "head")

    def __init__(self) -> None:
        super().__init__()
        self.inner = Stage()
        self.head = Dense(5, 3)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.head(self.inner(x))
        return y

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (_rows(7, generator),)


class WithExtras(nn.Module):
    """A block with `extras` small layers inside, and another block registered after it.

    The extras are drawn last, so the other weights do not depend on how many there are.
    """

    UNITS = ("block", "after")

    def __init__(self, extras: int = 1) -> None:
        super().__init__()
        self.stem = Dense(4, 7)
        self.block = nn.Sequential(Dense(7, 3), nn.Sequential(), Dense(3, 6))
        self.after = Dense(6, 5)
        self.block[1] = nn.Sequential(*(Dense(3, 3) for _ in range(extras)))

    @staticmethod
    def extra_paths(extras: int) -> list[str]:
        return [f"block.1.{index}" for index in range(extras)]

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.after(self.block(self.stem(x)))
        return y

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (_rows(4, generator),)


class Bundled(nn.Module):
    """Takes its inputs as a tensor, and as a dict that holds a list and integer indices."""

    UNITS = ("head",)

    def __init__(self) -> None:
        super().__init__()
        self.stem = Dense(5, 6)
        self.head = Dense(6, 5)

    def forward(self, x: Tensor, more: Mapping[str, Any]) -> Tensor:
        terms: Sequence[Tensor] = more["terms"]
        y: Tensor = self.head(self.stem(x + terms[0] * terms[1]))
        return y.index_select(1, more["columns"])

    def batch(self, generator: Generator) -> tuple[Tensor, dict[str, Any]]:
        terms = [_rows(5, generator), _rows(5, generator)]
        columns = torch.randperm(5, generator=generator)
        return _rows(5, generator), {"terms": terms, "columns": columns}


class SingleLinear(nn.Linear):
    """A linear layer from 10 features to 11: 121 elements."""

    def __init__(self) -> None:
        super().__init__(10, 11)

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (_rows(10, generator),)


class Parameterless(nn.Module):
    """Has a buffer and no parameter."""

    gain: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("gain", torch.rand(5) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.gain.to(x.dtype)).tanh()

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (_rows(5, generator),)
