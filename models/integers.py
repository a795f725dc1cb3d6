"""A model whose arithmetic is exact even in bfloat16."""

from __future__ import annotations

import torch
from torch import Generator, Tensor, nn

SHAPE = (5, 7)


class _Affine(nn.Module):
    shift: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randint(1, 3, SHAPE).float())
        self.register_buffer("shift", torch.randint(1, 3, SHAPE).float())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight + self.shift.to(x.dtype)


class SmallIntegers(nn.Module):
    """Three elementwise layers on positive integers.

    Until the first step, and with the output's sum as the loss, every gradient is an integer from
    1 to 22. bfloat16 holds integers up to 256, so sums over a few ranks are exact in any order.
    """

    UNITS = ("inner", "head")

    def __init__(self) -> None:
        super().__init__()
        self.stem = _Affine()
        self.inner = _Affine()
        self.head = _Affine()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.head(self.inner(self.stem(x)))
        return y

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randint(1, 5, SHAPE, generator=generator).float().requires_grad_(),)
