"""Read bytes from the device's allocator."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import partial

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
        self.workspace = max(
            self._scratch(partial(nn.functional.linear, weight, weight, weight[0])),
            self._scratch(partial(torch.mm, weight, weight)),
        )
        """What a matrix product takes while it runs, and gives back: any peak may include it."""
        del weight
        gc.collect()
        self._start = devices.allocated(device)[0]
        self.peak()

    def _scratch(self, compute: Callable[[], object]) -> int:
        devices.reset_peak(self._device)
        result = compute()
        held, peak = devices.allocated(self._device)
        del result
        return peak - held

    def held(self) -> int:
        return devices.allocated(self._device)[0] - self._start

    def peak(self) -> int:
        """The most that was held since the last call."""
        peak = devices.allocated(self._device)[1] - self._start
        devices.reset_peak(self._device)
        return peak
