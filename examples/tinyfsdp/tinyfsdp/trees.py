"""The tensors in a module's inputs and outputs."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    def visit(leaf: Any) -> Any:
        if dataclasses.is_dataclass(type(leaf)):
            leaf = copy.copy(leaf)
            vars(leaf).update(map_tensors(vars(leaf), change))
        return change(leaf) if isinstance(leaf, Tensor) else leaf

    return tree_map(visit, value)


def differentiable(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(value, found.append)
    return [tensor for tensor in found if tensor.requires_grad]
