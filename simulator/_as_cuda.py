"""Points the calls that name CUDA at the simulator, for libraries that know no other device."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._device import _device_constructors

from . import _device_module

_SAME_NAME = """
    Event StreamContext current_device current_stream default_stream device
    empty_cache get_device_name get_rng_state initial_seed is_bf16_supported
    is_current_stream_capturing manual_seed manual_seed_all max_memory_allocated
    max_memory_reserved memory_allocated memory_reserved memory_stats memory_summary
    reset_peak_memory_stats set_device set_rng_state set_stream stream synchronize
""".split()  # noqa: SIM905
_TOTAL_MEMORY = 16 << 30
_CAPABILITY = (8, 0)
"""The first that has bf16, as `sim` does."""
_Device = torch.device


def stand_in_for_cuda() -> None:
    """After `install`, and before the library's import: make CUDA mean `sim` in this process.

    A device's `type` still says ``sim``.
    """
    _redirect_module()
    _redirect_device_names()
    _set(torch.Tensor, "cuda", _move)
    _set(
        torch.Tensor,
        "is_cuda",
        property(_except_for_torch(lambda self: self.is_sim, lambda self: False)),
    )


def _set(owner: object, name: str, value: object) -> None:
    setattr(owner, name, value)


def _redirect_module() -> None:
    replacements: dict[str, object] = {name: getattr(_device_module, name) for name in _SAME_NAME}
    for name in ("is_available", "is_initialized", "device_count"):
        replacements[name] = _except_for_torch(
            getattr(_device_module, name), getattr(torch.cuda, name)
        )
    replacements["Stream"] = _Stream
    replacements |= {
        "init": lambda: None,
        "_lazy_call": lambda call, **_: call(),
        "get_device_capability": lambda device=None: _CAPABILITY,
        "get_device_properties": _properties,
        "mem_get_info": _free_and_total,
        "reset_max_memory_allocated": _device_module.reset_peak_memory_stats,
    }
    for name, value in replacements.items():
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.streams):
            if hasattr(module, name):
                _set(module, name, value)
    for name in ("range_push", "range_pop", "mark"):
        _set(torch.cuda.nvtx, name, lambda *_: 0)
    _set(torch.cuda.nvtx, "range", contextlib.contextmanager(lambda *_, **__: iter([None])))


def _properties(device: object = None) -> SimpleNamespace:
    major, minor = _CAPABILITY
    name = _device_module.get_device_name()
    return SimpleNamespace(name=name, major=major, minor=minor, total_memory=_TOTAL_MEMORY)


def _free_and_total(device: Any = None) -> tuple[int, int]:
    return _TOTAL_MEMORY - _device_module.memory_allocated(device), _TOTAL_MEMORY


class _AnyStream(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Stream)


class _Stream(metaclass=_AnyStream):
    """`torch.cuda.Stream`, whose device may be an index or None."""

    def __new__(cls, device: Any = None, priority: int = 0) -> Any:
        return torch.Stream(_place(device), priority=priority)


def _place(device: Any) -> torch.device:
    """The device that a CUDA call means by `device`."""
    return _Device("sim", _device_module._index(_translate(device)))


def _translate(value: Any) -> Any:
    if type(value) is str and value.partition(":")[0] == "cuda":
        return value.replace("cuda", "sim")
    if type(value) is _Device and value.type == "cuda":
        return _Device("sim", value.index)
    return value


def _translating(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def translated(*args: Any, **kwargs: Any) -> Any:
        return call(*map(_translate, args), **{k: _translate(v) for k, v in kwargs.items()})

    return translated


class _AnyDevice(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Device)


def _redirect_device_names() -> None:
    likes = [f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn")]
    makers = [each.__name__ for each in _device_constructors()]
    for name in (*likes, *makers, "normal", "set_default_device"):
        if hasattr(torch, name):
            _set(torch, name, _translating(getattr(torch, name)))
    for name in ("to", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"):
        _set(torch.Tensor, name, _translating(getattr(torch.Tensor, name)))
    for owner in (torch.autocast, torch.amp.GradScaler):
        _set(owner, "__init__", _translating(owner.__init__))
    # `with torch.device("meta")` knows the factories by what their C++ code reports itself as.
    _device_constructors().update(getattr(torch, name) for name in makers if hasattr(torch, name))
    make = _translating(_Device)
    members = {"__new__": lambda cls, *args, **kwargs: make(*args, **kwargs), "__module__": "torch"}
    _set(torch, "device", _AnyDevice("device", (), members))


def _move(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **more: Any) -> Any:
    return tensor.to(_place(device), non_blocking=non_blocking, **more)


def _except_for_torch(
    pretence: Callable[..., Any], truth: Callable[..., Any]
) -> Callable[..., Any]:
    """torch itself gets the truth, since it asks in order to choose code that only CUDA has."""

    def answer(*args: Any) -> Any:
        asker = f"{sys._getframe(1).f_globals.get('__name__')}."
        is_torch = asker.startswith("torch.") and not asker.startswith("torch.cuda.amp.")
        return (truth if is_torch else pretence)(*args)

    return answer
