"""Look safely at tensors whose storage a library may have freed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def has_storage(tensor: Tensor) -> bool:
    """Whether the memory behind `tensor` is there. Libraries free it by resizing it to 0."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):  # A wrapper's storage is a fake.
        inner = (getattr(tensor, name) for name in flatten()[0])
        return all(has_storage(each) for each in inner if isinstance(each, Tensor))
    if tensor.numel() == 0 or tensor.layout != torch.strided:
        return True
    if tensor.is_meta:
        return False
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    return bool(tensor.untyped_storage().nbytes() >= needed)


def guard_repr() -> None:
    """Keep `repr`, which pytest calls on a failed assertion, from reading freed memory."""
    plain: Any = Tensor.__repr__

    def guarded(self: Tensor, **kwargs: Any) -> str:
        try:
            freed = not self.is_meta and not has_storage(self)
        except RuntimeError:  # Nested and wrapper tensors have no strides or storage to look at.
            freed = False
        if freed:
            return f"tensor(<freed>, size={tuple(self.shape)}, dtype={self.dtype})"
        return str(plain(self, **kwargs))

    Tensor.__repr__ = guarded  # type: ignore[assignment]
