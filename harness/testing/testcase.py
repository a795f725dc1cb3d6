"""A base for tests written as classes, in PyTorch's style."""

from __future__ import annotations

from typing import Any

import expecttest
import pytest
import torch
from torch import Tensor

from fsdp_conformance.harness.testing.world import World


class TestCase(expecttest.TestCase):
    """Each test method runs on every rank, with the `fsdp_world` fixture as `self.world`.

    Set `world_size` on the class to fix the number of ranks.
    """

    world: World
    rank: int
    device: torch.device
    world_size: Any = None
    """On the ranks, always the size of this world."""

    @pytest.fixture(autouse=True)
    def _join_world(self, fsdp_world: World) -> None:
        self.world = fsdp_world
        self.rank = fsdp_world.rank
        self.device = fsdp_world.device
        vars(self)["world_size"] = fsdp_world.size  # A subclass may have made it a property.

    def assertEqual(self, first: Any, second: Any, msg: Any = None) -> None:
        """Compare tensors with `torch.testing.assert_close`, and all else as unittest does."""
        __tracebackhide__ = True
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            torch.testing.assert_close(first, second, msg=msg and (lambda text: f"{text}\n{msg}"))
        else:
            super().assertEqual(first, second, msg)
