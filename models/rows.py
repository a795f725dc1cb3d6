"""Elementwise products of any size, number and depth."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Extent:
    """Of a root and its inner units, which are all alike."""

    units: int = 1
    parameters: int = 1
    """In each."""
    elements: int = 5
    """In each of those."""
    nested: bool = False
    """Each unit lies in the one before, and not beside it."""

    @property
    def paths(self) -> list[str]:
        if self.nested:
            return list(accumulate(["0"] * self.units, "{}.{}".format))
        return [str(index) for index in range(self.units)]

    @property
    def shape(self) -> tuple[int, int]:
        """Of the input and the output, with a row for each parameter."""
        return (1 + self.units) * self.parameters, self.elements


class _Part(nn.Module):
    def __init__(self, extent: Extent) -> None:
        super().__init__()
        self._names = [f"w{index}" for index in range(extent.parameters)]
        for name in self._names:
            values = torch.randint(1, 8, (extent.elements,), dtype=torch.float32)
            self.register_parameter(name, nn.Parameter(values))

    def forward(self, x: Tensor) -> Tensor:
        own, rest = x[: len(self._names)], x[len(self._names) :]
        parts = list(self.children())
        results = [own * torch.stack([getattr(self, name) for name in self._names])]
        pieces = rest.chunk(len(parts)) if parts else ()
        return torch.cat(results + [part(each) for part, each in zip(parts, pieces, strict=True)])


class Rows(_Part):
    """Multiplies each row of its input by one parameter, in the order of `parameters()`."""

    def __init__(self, extent: Extent) -> None:
        super().__init__(extent)
        for path in extent.paths:
            self.set_submodule(path, _Part(extent))
