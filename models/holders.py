"""Layers of five features that hold more, or other things, than a matrix and a bias."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, prune

from fsdp_conformance.models.dense import Dense
from fsdp_conformance.models.layouts import Chain

UNITS = ("1", "2")


def around(layer: Callable[[], nn.Module]) -> nn.Module:
    """Such a layer in the root and in each of two units, each time after a plain one."""
    return Chain(5, *(nn.Sequential(Dense(5, 5), layer()) for _ in range(3)))


class Holder(nn.Module):
    """Holds what it is given under those names, and computes `use(self, x)`."""

    def __init__(self, use: Callable[[Any, Tensor], Tensor], **held: Any) -> None:
        super().__init__()
        self.use = use
        for name, value in held.items():
            setattr(self, name, value)

    def forward(self, x: Tensor) -> Tensor:
        return self.use(self, x)


def _gains(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.rand(shape) + 0.5)


def scalar() -> nn.Module:
    return Holder(lambda m, x: x * m.gain, gain=_gains())


def empty() -> nn.Module:
    return Holder(lambda m, x: x * m.gain + m.none.sum(), none=_gains(0, 3), gain=_gains(5))


def transposed() -> nn.Module:
    weight = nn.Parameter((torch.randn(7, 5) / 3).T)
    return Holder(lambda m, x: (x @ m.weight)[:, :5].tanh(), weight=weight)


def integer() -> nn.Module:
    """As quantised weights are: frozen, and with more digits than bf16 has."""
    codes = nn.Parameter(torch.randint(2**12, 2**14, (5,), dtype=torch.int32), False)

    def use(m: Any, x: Tensor) -> Tensor:
        y: Tensor = x * m.gain + ((m.codes % 4).to(x) - 1.5) / 4
        return y

    return Holder(use, gain=_gains(5), codes=codes)


def containers() -> nn.Module:
    listed = nn.ParameterList([_gains(5), _gains(1, 1, 5)])
    named = nn.ParameterDict({"weight": _gains(5), "module": _gains(1)})

    def use(m: Any, x: Tensor) -> Tensor:
        # A larger offset saturates the next layer, whose gradient bf16 then cannot resolve.
        y: Tensor = x * m.listed[0] * m.named["weight"] - m.listed[1][0] * m.named["module"] / 8
        return y / 2

    return Holder(use, listed=listed, named=named)


def absent() -> nn.Module:
    """A parameter, a buffer and a module that are registered as None."""
    layer = nn.Linear(5, 5, bias=False)
    layer.register_buffer("mask", None)
    layer.register_module("extra", None)
    return layer


def buffers() -> nn.Module:
    """Of truth values, of complex numbers, and without elements."""

    def use(m: Any, x: Tensor) -> Tensor:
        y: Tensor = x.masked_fill(m.mask, 0.5) + m.turns.imag.to(x.dtype)
        return y

    turns = nn.Buffer(torch.polar(torch.ones(5), torch.rand(5)), persistent=False)
    mask, none = nn.Buffer(torch.arange(5) == 1), nn.Buffer(torch.empty(0))
    return Holder(use, mask=mask, turns=turns, none=none)


def growing() -> nn.Module:
    """Each forward puts new tensors in its buffers' places, one longer, as in a cache of
    positions."""

    def use(m: Any, x: Tensor) -> Tensor:
        m.table = torch.cat([m.table, m.table[-1:] + 0.25])
        m.last = m.table[-1] / 2
        y: Tensor = x + m.last.to(x.dtype)
        return y

    table = nn.Buffer(torch.zeros(1), persistent=False)
    return Holder(use, table=table, last=nn.Buffer(torch.zeros(())))


def recurrent() -> nn.Module:
    """It keeps a list of its weights beside them."""
    return Holder(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(5, 5))


def attention() -> nn.Module:
    """It reads the weights of a child that it never calls."""
    return Holder(lambda m, x: m.heads(x, x, x)[0], heads=nn.MultiheadAttention(5, 1))


def convolution() -> nn.Module:
    layers = nn.Sequential(nn.Conv1d(3, 6, 3, padding=1, groups=3), nn.GroupNorm(2, 6), nn.Tanh())
    return Holder(lambda m, x: m.layers(x[None])[0, ::2], layers=layers)


def embedding() -> nn.Module:
    """One row is padding, one is looked up twice, and one never."""
    table, rows = nn.Embedding(5, 5, padding_idx=1), nn.Buffer(torch.tensor([3, 1, 3]))
    return Holder(lambda m, x: (x + m.table(m.rows)).tanh(), table=table, rows=rows)


def weight_norm() -> nn.Module:
    layer: nn.Module = parametrizations.weight_norm(nn.Linear(5, 5))
    return layer


def spectral_norm() -> nn.Module:
    """Each forward in training updates its buffers from its weight."""
    return parametrizations.spectral_norm(nn.Linear(5, 5))


def pruned() -> nn.Module:
    """A hook computes its weight before each forward."""
    layer: nn.Module = prune.random_unstructured(nn.Linear(5, 5), "weight", 0.3)
    return layer


class Noted(Dense):
    """Its state dict has an entry that is no tensor, and on which its output depends."""

    def __init__(self) -> None:
        super().__init__(5, 5)
        self.notes = {"factor": int(torch.randint(2**20, ())) / 2**20 + 0.5}

    def get_extra_state(self) -> dict[str, float]:
        return dict(self.notes)

    def set_extra_state(self, state: Any) -> None:
        self.notes = dict(state)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.notes["factor"]


def renamed() -> nn.Module:
    """Hooks save its buffer `gain` under an earlier name, and load it from there."""

    def on_saving(_: nn.Module, state: dict[str, Any], prefix: str, *more: Any) -> None:
        state[f"{prefix}gamma"] = state.pop(f"{prefix}gain")

    def on_loading(_: nn.Module, state: dict[str, Any], prefix: str, *more: Any) -> None:
        state[f"{prefix}gain"] = state.pop(f"{prefix}gamma")

    layer = Dense(5, 5)
    layer.register_state_dict_post_hook(on_saving)  # type: ignore[no-untyped-call]
    layer.register_load_state_dict_pre_hook(on_loading)  # type: ignore[no-untyped-call]
    return layer
