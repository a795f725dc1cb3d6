"""Equal layers in a row, whose bytes and operations can be counted by formula."""

from __future__ import annotations

import torch
from torch import Generator, Tensor, nn
from torch.utils.checkpoint import checkpoint

SAVED = 4
"""How many tensors of the input's size a layer keeps for backward, without checkpointing."""


class Layer(nn.Linear):
    def __init__(self, width: int, checkpointed: bool = False) -> None:
        super().__init__(width, width)
        self.checkpointed = checkpointed
        self.eager_calls = 0
        """How often it has computed without being compiled."""

    def forward(self, input: Tensor) -> Tensor:
        if self.checkpointed:
            y: Tensor = checkpoint(self._compute, input, use_reentrant=False)
            return y
        return self._compute(input)

    def _compute(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            self.eager_calls += 1
        x = super().forward(x)
        for _ in range(SAVED):
            x = x.tanh()
        return x


class Stack(nn.Sequential):
    """With `units`, the root manages the first layer, and each other layer is a unit."""

    def __init__(self, depth: int, width: int, rows: int = 1, checkpointed: bool = False) -> None:
        super().__init__(*(Layer(width, checkpointed) for _ in range(depth)))
        self.shape = (rows, width)

    @staticmethod
    def units(depth: int) -> list[str]:
        return [str(index) for index in range(1, depth)]

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randn(self.shape, generator=generator),)


class Recomputed(Stack):
    """Each layer is checkpointed from outside, so that backward calls it again."""

    def forward(self, input: Tensor) -> Tensor:
        for layer in self:
            input = checkpoint(layer, input, use_reentrant=False)
        return input
