"""Put a rank back as it was, so that no case affects the next."""

from __future__ import annotations

import gc
import os
import random
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.nn.modules import module as module_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fsdp_conformance.harness.devices.base import Device
from fsdp_conformance.harness.devices.registry import seed_all
from fsdp_conformance.harness.probes import collectives
from fsdp_conformance.harness.worker import torch_caches
from fsdp_conformance.harness.worker.global_state import GlobalState

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]
_MOST_SURVIVORS = 500
_MODULE_HOOKS = (
    *("forward_pre", "forward", "backward_pre", "backward"),
    *("module_registration", "parameter_registration", "buffer_registration"),
)


def _settings(device_type: str) -> list[_Setting]:
    settings: list[_Setting] = [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        (torch.get_num_threads, torch.set_num_threads),
        (os.getcwd, os.chdir),
        (gc.isenabled, lambda _: gc.enable()),
    ]
    for kind in {"cpu", device_type}:
        settings += [
            (partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind)),
            (partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)),
        ]
    return settings


class InitialState:
    """A rank's state before its first case. pytest itself restores the warning filters."""

    def __init__(self, device: Device, seed: int) -> None:
        torch_caches.silence_progress_bars()  # First, or its change is blamed on a case.
        self._global_state = GlobalState()
        self._device = device
        self._seed = seed
        self._stream = device.current_stream()
        self._settings = [(get, put, get()) for get, put in _settings(device.torch_device.type)]
        self._environment = dict(os.environb)
        self._groups = set(distributed_c10d._world.pg_map)
        self._traces = Counter(_traces())
        self._modules = 0
        self._allocated = self._release_memory()
        self.restore()

    def restore(self, after_failure: bool = False) -> str:
        """Undo what a case changed. Returns what cannot be undone, if anything."""
        if after_failure and (changed := self._global_state.change()):
            return f"the case may have changed {changed}"
        self._device.synchronize()
        groups = distributed_c10d._world.pg_map
        if not self._groups.issubset(groups):
            return "the case destroyed the harness's process groups"
        destroyed = self._destroy([group for group in groups if group not in self._groups])
        if torch._C._len_torch_function_stack():
            torch.set_default_device(None)
        for get, put, value in self._settings:
            if get() != value:
                put(value)
        if os.environb._data != self._environment:  # type: ignore[attr-defined]
            os.environb.clear()
            os.environb.update(self._environment)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._device.restore(self._stream)
        torch_caches.forget_compiled()
        self._reseed()
        # Autograd's thread lets go of the last graph only some time after backward has returned.
        for pause in (0.002, 0.02, 0.1):
            if not self._collect(destroyed):
                return ""
            time.sleep(pause)
        return self._collect(destroyed)

    def _collect(self, destroyed: list[weakref.ref[dist.ProcessGroup]]) -> str:
        """Collect the garbage, and name what is still there."""
        gc.collect()
        if any(group() is not None for group in destroyed):
            return "the library keeps a process group that the case created"
        if self._release_memory() > self._allocated:
            return "the case left memory allocated on the device"
        traces = Counter(_traces())
        if left := traces - self._traces:
            return f"the case left {' and '.join(left)} behind"
        if gone := self._traces - traces:
            return f"the case did away with {' and '.join(gone)}"
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            self._global_state.add_new_modules()
        # Late imports and a library's leaks would slow every later collection.
        if len(gc.get_objects()) > _MOST_SURVIVORS:
            gc.freeze()
        return ""

    def _release_memory(self) -> int:
        """Drop the device's caches and its peak, and return the bytes that are still allocated."""
        self._device.empty_cache()
        self._device.reset_peak()
        return self._device.allocated()[0]

    def _reseed(self) -> None:
        random.seed(self._seed)
        seed_all(self._device, self._seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(self._seed % 2**32)

    def _destroy(self, groups: list[dist.ProcessGroup]) -> list[weakref.ref[dist.ProcessGroup]]:
        # Newest first on every rank: for NCCL, destroying a group can be collective.
        for group in reversed(groups):
            collectives.forget(group)
            dist.destroy_process_group(group)
        if groups:
            torch_caches.forget_meshes(self._device)
        return [weakref.ref(group) for group in groups]


def _traces() -> Iterator[str]:
    """The threads, modes and global hooks, which no reset can take away."""
    for thread in threading.enumerate():
        # Threads that C++ started appear here too, as dummies, once they have run Python.
        if not isinstance(thread, threading._DummyThread):
            yield f"the thread {thread.name!r}"
    for mode in (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()):
        yield f"the torch mode {type(mode).__name__}"
    if torch.is_inference_mode_enabled():
        yield "inference mode"
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        yield "hooks on saved tensors"
    if distributed_c10d._world.pg_coalesce_state:
        yield "an open coalescing of collectives"
    for kind in _MODULE_HOOKS:
        for hook in getattr(module_hooks, f"_global_{kind}_hooks").values():
            name = getattr(hook, "__qualname__", type(hook).__name__)
            yield f"the global module hook {name} ({kind})"
