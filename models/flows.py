"""Models whose forward is more than one pass of one tensor through each layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsdp_conformance.models.dense import ROWS, Dense
from fsdp_conformance.models.layouts import Chain


class _Trunk(nn.Module):
    """A stem and a head in the root, around three blocks that keep five features."""

    UNITS = ("blocks.0", "blocks.1", "blocks.2")

    def __init__(self, block: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.stem = Dense(7, 5)
        self.blocks = nn.ModuleList(block() for _ in self.UNITS)
        self.head = Dense(5, 3)

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randn(ROWS, 7, generator=generator).requires_grad_(),)


class Routed(_Trunk):
    """Calls the blocks that `route` lists, in that order."""

    def __init__(self) -> None:
        super().__init__(lambda: nn.Sequential(Dense(5, 3), Dense(3, 5)))

    def forward(self, x: Tensor, route: Sequence[int] = (0, 1, 2)) -> Tensor:
        x = self.stem(x)
        for index in route:
            x = x + self.blocks[index](x)
        y: Tensor = self.head(x)
        return y


class _Recomputed(nn.Sequential):
    """Two layers, which are checkpointed unless `reentrant` is None."""

    def __init__(self, reentrant: bool | None) -> None:
        super().__init__(Dense(5, 3), Dense(3, 5))
        self.reentrant = reentrant

    def forward(self, input: Tensor) -> Any:
        layers: Callable[[Tensor], Tensor] = super().forward
        if self.reentrant is None:
            return layers(input)
        return checkpoint(layers, input, use_reentrant=self.reentrant)


class Checkpointed(_Trunk):
    """Checkpoints activations inside each block or, with a `span`, around that many at a time."""

    def __init__(self, reentrant: bool, span: int | None) -> None:
        super().__init__(lambda: _Recomputed(None if span else reentrant))
        self.reentrant = reentrant
        self.span = span

    def _run(self, x: Tensor, start: int, count: int) -> Tensor:
        for block in list(self.blocks)[start : start + count]:
            x = x + block(x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        if self.span:
            for start in range(0, len(self.blocks), self.span):
                x = checkpoint(self._run, x, start, self.span, use_reentrant=self.reentrant)
        else:
            x = self._run(x, 0, len(self.blocks))
        y: Tensor = self.head(x)
        return y


@dataclass
class Record:
    """A pair that is no container to code that knows only tuples, lists and dicts."""

    first: Tensor
    second: Tensor


@dataclass(frozen=True)
class Packing:
    """One way to hold two tensors in a structure."""

    pack: Callable[[Tensor, Tensor], Any]
    unpack: Callable[[Any], Sequence[Tensor]]


class _Crossing(nn.Module):
    def __init__(self, packing: Packing) -> None:
        super().__init__()
        self.packing = packing
        self.left = Dense(5, 5)
        self.right = Dense(5, 5)

    def forward(self, pair: Any, *, factor: float) -> Any:
        first, second = self.packing.unpack(pair)
        return self.packing.pack(self.left(second) * factor, self.right(first))


class Packed(nn.Module):
    """The root and its units take and return two tensors in a structure, and take a keyword."""

    UNITS = ("inner", "head")

    def __init__(self, packing: Packing) -> None:
        super().__init__()
        self.packing = packing
        self.inner = _Crossing(packing)
        self.middle = _Crossing(packing)
        self.head = _Crossing(packing)

    def forward(self, pair: Any, *, factor: float = 1.0) -> Any:
        pair = self.middle(self.inner(pair, factor=factor), factor=factor)
        return self.head(pair=pair, factor=factor)

    def batch(self, generator: Generator) -> tuple[Any]:
        pair = [torch.randn(ROWS, 5, generator=generator).requires_grad_() for _ in range(2)]
        return (self.packing.pack(*pair),)


class _Centred(Dense):
    """Subtracts the batch's mean in training, and a running mean in evaluation."""

    mean: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.register_buffer("mean", torch.rand(inputs))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x - self.mean)
        self.mean.lerp_(x.detach().mean(0), 0.25)
        return super().forward(x - x.mean(0))


class Modal(Chain):
    """Every layer computes differently in evaluation, and updates a buffer in training."""

    UNITS = ("1", "1.1", "2")

    def __init__(self) -> None:
        inner = nn.Sequential(_Centred(7, 6), _Centred(6, 5))
        super().__init__(5, _Centred(5, 7), inner, _Centred(5, 3))
