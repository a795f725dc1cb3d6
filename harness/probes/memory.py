"""Read bytes from the device's allocator."""

from __future__ import annotations

import gc

import torch
from torch import nn

from fsdp_conformance.harness import devices
from fsdp_conformance.harness.signals import NotRun


class Meter:
    """Counts allocated bytes from now on. Reserved ones would include the allocator's cache."""

    def __init__(self, device: torch.device) -> None:
        if device.type == "cpu":
            raise NotRun("counting bytes needs an accelerator, and the device is cpu")
        self._device = device
        # Matrix products keep a workspace for each thread, and backward has a thread of its own.
        weight = torch.ones(8, 8, device=device, requires_grad=True)
        nn.functional.linear(weight, weight, weight[0]).sum().backward()
        del weight
        gc.collect()
        self._start = devices.allocated(device)[0]
        self.peak()

    def held(self) -> int:
        return devices.allocated(self._device)[0] - self._start

    def peak(self) -> int:
        """The most that was held since the last call."""
        peak = devices.allocated(self._device)[1] - self._start
        torch.accelerator.reset_peak_memory_stats(self._device)
        return peak
