"""Elementwise models in which nothing is ever rounded.

Weights start as small integers, and inputs are small multiples of the number of ranks. With the
output's sum as the loss, a weight's gradient is its input, so the mean over the ranks is an integer
in any order of summing and dividing. An input's gradient is its weight, so backward needs both.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Generator, Tensor, nn

SHAPE = (5, 3)
PARTS = ("stem", "inner", "head")


class Scale(nn.Module):
    """Has the parameters `a` and `b`, each with an input of its own, and uses those named."""

    def __init__(self) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.randint(1, 4, SHAPE).float())
        self.b = nn.Parameter(torch.randint(1, 4, SHAPE).float())

    def forward(self, x: Tensor, names: str = "ab") -> Tensor:
        return torch.cat([x["ab".index(name)] * getattr(self, name) for name in names])


class Scales(nn.Module):
    """Three parts side by side, of which `stem` lies in the root."""

    UNITS = ("inner", "head")
    part: type[Scale] = Scale

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks = ranks
        self.stem = self.part()
        self.inner = self.part()
        self.head = self.part()

    def forward(self, x: Tensor, uses: Mapping[str, str] | None = None) -> Tensor:
        """`uses` names the parameters that a part uses, where those are not both."""
        names = dict.fromkeys(PARTS, "ab") | dict(uses or {})
        return torch.cat([getattr(self, part)(x[i], names[part]) for i, part in enumerate(PARTS)])

    def batch(self, generator: Generator) -> tuple[Tensor]:
        steps = torch.randint(1, 4, (len(PARTS), 2, *SHAPE), generator=generator)
        return ((steps * self.ranks).float().requires_grad_(),)


class _Viewing(Scale):
    def forward(self, x: Tensor, names: str = "ab") -> Tensor:
        return super().forward(x, names).view(-1)


class Views(Scales):
    """The root and its parts return views, and the root adds in place to that of `changed`."""

    part = _Viewing

    def __init__(self, ranks: int, changed: str) -> None:
        super().__init__(ranks)
        self.changed = changed

    def forward(self, x: Tensor, uses: Mapping[str, str] | None = None) -> Tensor:
        outputs = {part: getattr(self, part)(x[i]) for i, part in enumerate(PARTS)}
        if self.changed:
            outputs[self.changed].add_(1)
        return torch.cat(list(outputs.values())).view(-1, 3)


class _Keeping(Scale):
    hidden: Tensor

    def forward(self, x: Tensor, names: str = "ab") -> Tensor:
        output = super().forward(x, names)
        self.hidden = super().forward(x.flip(0), names)
        return output


class Keeps(Scales):
    """After its output, each part computes a second value, and keeps it as `hidden`."""

    part = _Keeping
