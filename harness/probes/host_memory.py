"""Count the bytes in tensors on the host, pinned or not."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves


class HostMeter(TorchDispatchMode):
    """A context that reads like a `Meter`. The host's allocator keeps no count, so this follows
    each CPU tensor that an operator makes in it. What is allocated around torch is missed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._bare: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """Storages that came without a tensor. They are taken for new once they are copied into,
        which is how `deepcopy` fills one."""
        self._peak = 0

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # A subclass comes back here with the tensors that it wraps.
        given = _on_host((args, kwargs))
        result = func(*args, **kwargs or {})
        made = _on_host(result) - given
        if func.overloadpacket is torch.ops.aten.set_:
            self._bare |= made
            return result
        if func.overloadpacket is torch.ops.aten.copy_:
            made = {each for each in _on_host(result) if each in self._bare}
        if made:
            self._storages |= made
            self._peak = max(self._peak, self.held())
        return result

    def held(self) -> int:
        return sum(each.nbytes() for each in self._storages)

    def peak(self) -> int:
        """The most that was held since the last call."""
        peak, self._peak = self._peak, self.held()
        return max(peak, self._peak)


def _on_host(value: Any) -> set[torch.UntypedStorage]:
    return {
        each.untyped_storage()
        for each in tree_leaves(value)
        if isinstance(each, Tensor) and not isinstance(each, FakeTensor) and each.is_cpu
    }
