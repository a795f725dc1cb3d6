"""Gathering and freeing by hand, and what surrounds a pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.distributed.fsdp import FSDPModule

from fsdp_conformance.adapters.torch_fsdp2.tree import Tree
from fsdp_conformance.adapters.torch_fsdp2.tunings import Tuning
from fsdp_conformance.harness import Capability, Strategy

CAPABILITIES = (
    Capability.UNSHARD,
    Capability.KEEP_GATHERED,
    *[Capability.RECOVERY] * hasattr(FSDPModule, "reset_iter_state"),
)


class Passes(Tree):
    reshard_after_forward: bool | None = None
    """What `fully_shard` was given, for a strategy that leaves it open."""

    def unshard(self, unit: str, wait: bool) -> Callable[[], object]:
        handle = self.units[unit].unshard(async_op=not wait)
        return handle.wait if handle else lambda: None

    def reshard(self, unit: str) -> None:
        self.units[unit].reshard()

    @contextmanager
    def keep_gathered(self) -> Iterator[None]:
        self._set_resharding(False)
        try:
            yield
        finally:
            self._set_resharding(True)

    def _set_resharding(self, on: bool) -> None:
        self.module.set_is_last_backward(on)
        self.module.set_reshard_after_backward(on)
        after_forward = on and self.recipe.options.strategy == Strategy.FULL
        for path, unit in self.units.items():
            freed = bool(path) if self.reshard_after_forward is None else self.reshard_after_forward
            unit.set_reshard_after_forward(after_forward and freed, recurse=False)

    def recover(self) -> None:
        self.module.reset_iter_state()

    def step(self) -> None:
        super().step()
        if self.recipe.options.tuning == Tuning.PREFETCH:
            stream = torch.get_device_module(self.recipe.device).current_stream()
            self.module.set_post_optim_event(stream.record_event())
