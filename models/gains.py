"""Elementwise products, whose gradients can be worked out by hand."""

from __future__ import annotations

import torch
from torch import Generator, Tensor, nn


class Gain(nn.Module):
    """`w * x` with `w` all ones. With the sum as the loss, the gradient is `x`."""

    def __init__(self, size: int = 5) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return self.w * x

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randint(1, 9, (5,), generator=generator).float(),)


class TwoGains(nn.Module):
    """Sums those of the gains `a` and `b` that `use` names."""

    def __init__(self) -> None:
        super().__init__()
        self.a = Gain()
        self.b = Gain()

    def forward(self, x: Tensor, use: str = "ab") -> Tensor:
        return torch.stack([getattr(self, name)(x) for name in use]).sum(0)

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return self.a.batch(generator)


class Keyed(nn.Module):
    """A gain on the last digits of integers that no floating-point type of 32 bits holds."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = Gain()

    def forward(self, x: Tensor, keys: Tensor) -> Tensor:
        y: Tensor = self.gain(x + (keys % 10).to(x.dtype))
        return y

    def batch(self, generator: Generator) -> tuple[Tensor, Tensor]:
        return (*self.gain.batch(generator), torch.randint(2**40, 2**41, (5,), generator=generator))


class Tally(nn.Module):
    """A gain in a unit, with buffers that forward updates in place, each rank its own."""

    UNITS = ("inner",)
    total: Tensor
    calls: Tensor

    def __init__(self, depth: int = 1) -> None:
        super().__init__()
        self.gain = Gain()
        self.inner = Tally(depth - 1) if depth else nn.Identity()
        self.register_buffer("total", torch.zeros(5))
        # Beyond what a 16-bit float counts in ones.
        self.register_buffer("calls", torch.tensor(100_001))

    def forward(self, x: Tensor) -> Tensor:
        self.total += x.detach().to(self.total.dtype)
        self.calls += 1
        y: Tensor = self.gain(x) + self.inner(x)
        return y / 8

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return self.gain.batch(generator)
