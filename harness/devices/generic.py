"""Any accelerator that has torch's usual device module."""

from __future__ import annotations

import os
from collections.abc import Set as AbstractSet
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fsdp_conformance.harness.devices.base import CUDA_GRANULARITY, Device, Granularity, Inventory

_CYCLES_A_PRODUCT = 200_000
"""Roughly, for two matrices of 1024 rows. A planted race shows whether that is enough."""
_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd")
"""NVML, which is safe, opens the other nvidia nodes; only CUDA opens this one."""


class GenericDevice(Device):
    """Goes through `torch.accelerator` and `torch.<type>`. A plug-in sets `type`."""

    type: str
    """torch's name for the device."""
    is_accelerator = True
    is_simulated = False

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device(self.type, index)

    @property
    def module(self) -> Any:
        return torch.get_device_module(self.type)

    def inventory(self) -> Inventory:
        count = self.module.device_count() if self.module.is_available() else 0
        names = [f"{self.type}-{index}" for index in range(count)]
        return Inventory(names, self.type, dist.Backend.default_device_backend_map.get(self.type))

    def can_fork(self) -> bool:
        for entry in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if os.readlink(entry).startswith(_DRIVER_FILES):
                    return False
        if (child := os.fork()) == 0:
            refuses = True
            with suppress(BaseException):
                refuses = getattr(getattr(torch, self.type, None), "_is_in_bad_fork", bool)()
            os._exit(bool(refuses))
        return os.waitpid(child, 0)[1] == 0

    def bind(self) -> None:
        torch.accelerator.set_device_index(self.torch_device.index)

    def missing_operators(self, backend: str) -> AbstractSet[str]:
        return frozenset()

    def seed(self, value: int) -> None:
        self.module.manual_seed_all(value)

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.torch_device)

    def current_stream(self) -> torch.Stream | None:
        return torch.accelerator.current_stream(self.torch_device)

    def restore(self, stream: torch.Stream | None) -> None:
        if stream is not None:
            torch.accelerator.set_device_index(self.torch_device)
            torch.accelerator.set_stream(stream)

    def delay(self, cycles: int) -> None:
        if sleep := getattr(self.module, "_sleep", None):
            sleep(cycles)
            return
        square, product = torch.zeros(2, 1024, 1024, device=self.torch_device)
        for _ in range(max(1, cycles // _CYCLES_A_PRODUCT)):
            torch.mm(square, square, out=product)

    def race_checker(self) -> AbstractContextManager[Any] | None:
        return None

    def granularity(self) -> Granularity:
        return CUDA_GRANULARITY

    # The memory calls of `torch.accelerator` fail an assertion on some vendors' allocators.

    def allocated(self) -> tuple[int, int]:
        module, device = self.module, self.torch_device
        return module.memory_allocated(device), module.max_memory_allocated(device)

    def reserved(self) -> int:
        return int(self.module.memory_reserved(self.torch_device))

    def reset_peak(self) -> None:
        self.module.reset_peak_memory_stats(self.torch_device)

    def empty_cache(self) -> None:
        self.module.empty_cache()
