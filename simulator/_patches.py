"""The two places where torch's Python code needs help with a simulated device."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def print_freed_tensors() -> None:
    """Make `repr` say that a tensor's storage is freed; reading the values would raise."""
    format_values: Callable[[torch.Tensor, int], str] = torch._tensor_str._tensor_str

    def format_unless_freed(self: torch.Tensor, indent: int) -> str:
        if self.device.type == "sim" and self.numel() and not self.untyped_storage().nbytes():
            return f"<freed storage>, size={tuple(self.shape)}"
        return format_values(self, indent)

    torch._tensor_str._tensor_str = format_unless_freed


@functools.cache
def locate_empty_sharded_tensors() -> None:
    """Let a rank with no shard of a `ShardedTensor` tell its device; torch would ask CUDA."""
    # Slow to import, and of no use before there is a process group.
    from torch.distributed._shard.sharded_tensor.api import _SHARDED_OPS

    getter = torch.Tensor.device.__get__
    device_of = _SHARDED_OPS[getter]

    def device_even_if_empty(types: Any, args: Any, kwargs: Any, group: Any) -> Any:
        if not args[0].local_shards() and group and group._get_backend_name() != "gloo":
            return torch.device("sim", torch.accelerator.current_device_index())
        return device_of(types, args, kwargs, group)

    _SHARDED_OPS[getter] = device_even_if_empty
