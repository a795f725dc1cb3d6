"""Read bytes from the device's allocator."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from fsdp_conformance.harness.devices.registry import device_for
from fsdp_conformance.harness.signals import NotRun


class Meter:
    """Counts allocated bytes from now on. Reserved ones would include the allocator's cache."""

    def __init__(self, device: torch.device) -> None:
        self._device = device_for(device)
        if not self._device.is_accelerator:
            raise NotRun(f"counting bytes needs an accelerator, and the device is {device.type}")
        # Matrix products keep a workspace for each thread, and backward has a thread of its own.
        weight = torch.ones(8, 8, device=device, requires_grad=True)
        nn.functional.linear(weight, weight, weight[0]).sum().backward()
        self.workspace = max(
            self._scratch(partial(nn.functional.linear, weight, weight, weight[0])),
            self._scratch(partial(torch.mm, weight, weight)),
        )
        """What a matrix product takes while it runs, and gives back: any peak may include it."""
        del weight
        gc.collect()
        self._start = self._device.allocated()[0]
        self.peak()

    def _scratch(self, compute: Callable[[], object]) -> int:
        self._device.reset_peak()
        result = compute()
        held, peak = self._device.allocated()
        del result
        return peak - held

    def held(self) -> int:
        return self._device.allocated()[0] - self._start

    def peak(self) -> int:
        """The most that was held since the last call."""
        peak = self._device.allocated()[1] - self._start
        self._device.reset_peak()
        return peak
