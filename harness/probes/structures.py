"""Walk the tensors in nested inputs and outputs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Rebuild tuples, lists, dicts and dataclasses with `change` applied to each tensor."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return type(value)((key, map_tensors(item, change)) for key, item in value.items())
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, map_tensors(getattr(value, field.name), change))
    return value


def named_tensors(value: Any, name: str) -> dict[str, Tensor]:
    """The tensors in `value`, under names such as `output['logits'][0]`."""
    if isinstance(value, Tensor):
        return {name: value}
    children: dict[str, Any] = {}
    if isinstance(value, dict):
        children = {f"{name}[{key!r}]": item for key, item in value.items()}
    elif isinstance(value, list | tuple):
        children = {f"{name}[{index}]": item for index, item in enumerate(value)}
    elif dataclasses.is_dataclass(value):
        children = {f"{name}.{f.name}": getattr(value, f.name) for f in dataclasses.fields(value)}
    return {
        path: tensor
        for child, item in children.items()
        for path, tensor in named_tensors(item, child).items()
    }
