"""Models that are built on the meta device. One function gives each module its values."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Generator, Tensor, nn

Initialiser = Callable[["Layer"], None]
BOUND = 0.25
"""`uniform` and `normal` draw with the spread of a uniform distribution within this bound."""
SPREAD = BOUND / 3**0.5


class Layer(nn.Module):
    """A linear layer and a tanh, with a saved, an unsaved and an integer buffer."""

    gain: Tensor
    shift: Tensor
    serial: Tensor

    def __init__(self, inputs: int, outputs: int, initialiser: Initialiser) -> None:
        super().__init__()
        self.inputs, self.outputs, self.initialiser = inputs, outputs, initialiser
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs))
        self.register_buffer("gain", torch.empty(outputs))
        self.register_buffer("shift", torch.empty(outputs), persistent=False)
        self.register_buffer("serial", torch.empty((), dtype=torch.int64))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.initialiser(self)

    def forward(self, x: Tensor) -> Tensor:
        y = nn.functional.linear(x, self.weight, self.bias).tanh()
        return y * self.gain.to(y.dtype) + self.shift.to(y.dtype)


class Layers(nn.Module):
    """With `UNITS`: two layers in the root, and a unit inside a unit. `width` is the least."""

    UNITS = ("inner", "inner.1")

    def __init__(self, initialiser: Initialiser, width: int = 5, *, tied: bool = False) -> None:
        super().__init__()
        self.stem = Layer(width, width + 2, initialiser)
        self.inner = nn.Sequential(
            Layer(width + 2, width + 4, initialiser), Layer(width + 4, width, initialiser)
        )
        self.head = Layer(width, width + 2, initialiser)
        if tied:
            self.head.weight = self.stem.weight

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.head(self.inner(self.stem(x)))
        return y

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randn(3, self.stem.inputs, generator=generator).requires_grad_(),)


def constants(layer: Layer) -> None:
    """One value for each tensor, which depends on the layer's shape."""
    layer.weight.fill_(1 / (layer.inputs + 1))
    layer.bias.fill_(-1 / (layer.outputs + 2))
    layer.gain.fill_(1 + 1 / layer.outputs)
    layer.shift.fill_(1 / (layer.inputs + 4))
    layer.serial.fill_(2**40 + layer.outputs)


def ramp(layer: Layer) -> None:
    """Each weight depends on its row and its column, and needs no rounding."""
    constants(layer)
    ones = torch.ones_like(layer.weight)
    damping = 4 ** (layer.inputs // 10).bit_length()  # Or a wide layer would saturate.
    layer.weight.copy_((ones.cumsum(0) / 16 - ones.cumsum(1) * 11 / 128) / damping)


def blank_row(layer: Layer) -> None:
    """The last row is zeroed through an index, as an embedding's padding row is."""
    constants(layer)
    layer.weight[layer.outputs - 1].fill_(0)


def uniform(layer: Layer) -> None:
    constants(layer)
    for tensor in (layer.weight, layer.bias, layer.gain):
        nn.init.uniform_(tensor, -BOUND, BOUND)


def uniform_weights(layer: Layer) -> None:
    """No buffer is drawn, so only parameters move the generator on."""
    constants(layer)
    nn.init.uniform_(layer.weight, -BOUND, BOUND)


def normal(layer: Layer) -> None:
    constants(layer)
    for tensor in (layer.weight, layer.bias, layer.gain):
        nn.init.normal_(tensor, std=SPREAD)


def kaiming(layer: Layer) -> None:
    """Like `uniform`, but the weight's bound is worked out from the shape that the tensor shows."""
    uniform(layer)
    nn.init.kaiming_uniform_(layer.weight, mode="fan_out", nonlinearity="linear")
    layer.weight.mul_(SPREAD * layer.outputs**0.5)
