"""The side streams on which a model's collectives overlap its compute."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


class Streams:
    """On the CPU these do nothing."""

    def __init__(self, device: torch.device) -> None:
        self._api = torch.get_device_module(device)
        self.gather = self._api.Stream()
        self.reduce = self._api.Stream()

    @property
    def compute(self) -> Any:
        return self._api.current_stream()

    def on(self, stream: Any) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self._api.stream(stream)
        return context

    @staticmethod
    def lend(tensor: Tensor, stream: Any) -> None:
        """Keep the allocator from reusing the memory until `stream` is done with it."""
        if not tensor.is_cpu:
            tensor.record_stream(stream)
