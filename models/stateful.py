"""Models whose state is awkward to save: it changes in forward, or is tied, frozen or tiny.

All but `Factor` have the units of `Nested`.
"""

from __future__ import annotations

import torch
from torch import Generator, Tensor, nn

from fsdp_conformance.models.dense import Dense, Nested


class Counted(Nested):
    """Counts its training forwards in a buffer, on which the output depends."""

    calls: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("calls", torch.randint(1, 2**20, ()))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self.calls.add_(1)
        y = super().forward(x)
        return y + (self.calls % 5).to(y.dtype) / 16


class Tied(Counted):
    """The root's first and last layers share their weight."""

    def __init__(self) -> None:
        super().__init__()
        self.echo = Dense(5, 7)
        self.echo.weight = self.stem.weight

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([super().forward(x), self.echo(x.flip(1))], dim=1)


class Frozen(Counted):
    """The innermost unit is not trained, and so has no optimizer state."""

    def __init__(self) -> None:
        super().__init__()
        self.inner.core.requires_grad_(False)


class Factor(nn.Module):
    """One element in all, so that every rank but one holds nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(1) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randn(3, 5, generator=generator),)


class Tiny(Counted):
    """The last unit has one element, so that every rank but one holds nothing of it."""

    def __init__(self) -> None:
        super().__init__()
        self.set_submodule("head", Factor())
        self.offset = torch.rand(5)
