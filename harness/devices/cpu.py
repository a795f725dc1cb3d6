"""The CPU, which has no streams and keeps no count of its memory."""

from __future__ import annotations

import torch

from fsdp_conformance.harness.devices.base import Granularity
from fsdp_conformance.harness.devices.generic import GenericDevice


class CpuDevice(GenericDevice):
    type = "cpu"
    is_accelerator = False

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cpu")

    def bind(self) -> None:
        pass

    def seed(self, value: int) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def current_stream(self) -> None:
        return None

    def delay(self, cycles: int) -> None:
        pass

    def granularity(self) -> Granularity:
        return Granularity()

    def allocated(self) -> tuple[int, int]:
        return 0, 0

    def reserved(self) -> int:
        return 0

    def reset_peak(self) -> None:
        pass

    def empty_cache(self) -> None:
        pass
