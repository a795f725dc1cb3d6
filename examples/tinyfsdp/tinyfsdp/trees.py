"""The tensors in a module's inputs and outputs."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A container is copied only if a tensor in it changes, so writes to others show."""
    if isinstance(value, Tensor):
        return change(value)
    is_record = dataclasses.is_dataclass(type(value))
    items = vars(value) if is_record else value
    if not isinstance(items, dict | list | tuple):
        return value
    old = items if isinstance(items, dict) else dict(enumerate(items))
    new = {key: map_tensors(item, change) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()):
        return value
    if not isinstance(items, dict):
        return getattr(value, "_make", type(value))(new.values())
    value = copy.copy(value)
    (vars(value) if is_record else value).update(new)
    return value


def differentiable(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return [tensor for tensor in found if tensor.requires_grad]
