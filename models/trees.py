"""A model of any shape, built from a description."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from string import ascii_lowercase
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Node:
    """One module. Its children are called `a`, `b` and so on."""

    layer: Literal["linear", "scalar", "none"] = "linear"
    """Its own parameters: a matrix and a bias, a single number, or none."""
    unit: bool = False
    children: tuple[Node, ...] = ()
    frozen: bool = False
    spare: bool = False
    """It has one more parameter, which it never uses."""
    twice: bool = False
    """Its parent calls it twice."""
    checkpoint: Literal["no", "plain", "reentrant"] = "no"
    """How its parent checkpoints it."""
    call: Literal["position", "keyword", "tuple", "dict"] = "position"
    """How its parent hands it its input, and takes its output: as it is, or in a container."""
    hooked: bool = False
    """A forward hook scales its output."""

    @property
    def has_unit(self) -> bool:
        return self.unit or any(child.has_unit for child in self.children)

    def named_children(self, path: str = "") -> Iterator[tuple[str, Node]]:
        for name, child in zip(ascii_lowercase, self.children, strict=False):
            yield f"{path}.{name}".lstrip("."), child

    def walk(self, path: str = "") -> Iterator[tuple[str, Node]]:
        """This node and all below it, with their paths."""
        yield path, self
        for inner, child in self.named_children(path):
            yield from child.walk(inner)


def _scaled(module: nn.Module, given: object, output: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each * 0.75, output)


def _call(child: nn.Module, call: str, skip: str, x: Tensor) -> Any:
    match call:
        case "keyword":
            return child(x=x, skip=skip)
        case "tuple":
            return child((None, x), skip=skip)[1]
        case "dict":
            return child({"x": x}, skip=skip)["x"]
    return child(x, skip=skip)


class Branch(nn.Module):
    def __init__(self, node: Node, width: int, path: str) -> None:
        super().__init__()
        self._node, self._path = node, path
        layers: dict[str, dict[str, tuple[int, ...]]] = {
            "linear": {"weight": (width, width), "bias": (width,)},
            "scalar": {"weight": (1,)},
            "none": {},
        }
        shapes = layers[node.layer] | ({"spare": (width,)} if node.spare else {})
        for name, shape in shapes.items():
            value = (torch.rand(shape) + 0.5) * torch.randn(shape).sign() / shape[-1] ** 0.5
            self.register_parameter(name, nn.Parameter(value, not node.frozen))
        if node.hooked:
            self.register_forward_hook(_scaled)
        for inner, child in node.named_children(path):
            self.add_module(inner.rpartition(".")[2], Branch(child, width, inner))

    weight: nn.Parameter
    bias: nn.Parameter

    def forward(self, x: Any, skip: str = "") -> Any:
        """`skip` is the path of a module to leave out."""
        if isinstance(x, Tensor):
            return self._compute(x, skip)
        return tree_map_only(Tensor, partial(self._compute, skip=skip), x)

    def _compute(self, x: Tensor, skip: str) -> Tensor:
        if self._node.layer == "linear":
            x = nn.functional.linear(x, self.weight, self.bias)
        elif self._node.layer == "scalar":
            x = x * self.weight
        x = x.tanh()
        for path, node in self._node.named_children(self._path):
            child = partial(_call, self.get_submodule(path.rpartition(".")[2]), node.call, skip)
            for _ in range((path != skip) * (1 + node.twice)):
                reentrant = node.checkpoint == "reentrant"
                if node.checkpoint == "no" or (reentrant and not x.requires_grad):
                    x = 0.5 * x + child(x)
                else:
                    x = 0.5 * x + checkpoint(child, x, use_reentrant=reentrant)
        return x


class Tree(Branch):
    """The root. It adds a parameter that is always trained, and a buffer that counts forwards."""

    offset: Tensor

    def __init__(self, node: Node, width: int, input_grad: bool) -> None:
        super().__init__(node, width, "")
        self.gate = nn.Parameter(torch.rand(width) / 2 + 0.5)
        self.register_buffer("offset", torch.zeros(width))
        self._width, self._input_grad = width, input_grad

    def forward(self, x: Tensor, skip: str = "") -> Tensor:
        output: Tensor = super().forward(x, skip) * self.gate + self.offset.to(x.dtype)
        if self.training:
            self.offset += 1 / 64
        return output

    def batch(self, generator: torch.Generator) -> tuple[Tensor]:
        return (torch.randn(4, self._width, generator=generator).requires_grad_(self._input_grad),)
