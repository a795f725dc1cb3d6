"""What the suite needs of a kind of device."""

from __future__ import annotations

from collections.abc import Set as AbstractSet
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch


@dataclass(frozen=True)
class Inventory:
    """The visible devices of one kind."""

    names: list[str] = field(default_factory=list)
    """By index, a name that is the same in every process. Runs lease devices by it."""
    model: str = ""
    backend: str | None = None
    """The collective backend to use, unless `--fsdp-backend` names another."""
    unique_names: bool = False
    """The names tell devices apart across machines too, as UUIDs do."""
    works_with_gloo: bool = False


@dataclass(frozen=True)
class Granularity:
    """How an allocator rounds. By default it does not."""

    block: int = 1
    """Each tensor counts as a multiple of this many bytes."""
    unsplit: int = 0
    """A tensor of more than this many bytes may count as up to so many more."""

    def most_added(self, nbytes: float) -> int:
        return self.block - 1 + self.unsplit * (nbytes > self.unsplit)


CUDA_GRANULARITY = Granularity(512, 1 << 20)


class Device(Protocol):
    """One device. Its class is called with the index, and must not touch the hardware then.

    Derive from `GenericDevice`: what later releases add to this protocol gets a default there.
    """

    torch_device: torch.device
    is_accelerator: bool
    """It has memory and streams of its own. If not, the cases that need those are `not-run`."""
    is_simulated: bool
    """It computes on the CPU, so cases may use smaller inputs."""

    def inventory(self) -> Inventory:
        """Asked in a throwaway process, which may start the driver."""

    def can_fork(self) -> bool:
        """Whether a fork of this process could still use the device. It must not change that."""

    def bind(self) -> None:
        """Make this the device of the process, before it joins a process group."""

    def missing_operators(self, backend: str) -> AbstractSet[str]:
        """The `c10d::` operators for which `backend` refuses its tensors, or crashes on them."""

    def seed(self, value: int) -> None:
        """Seed the device's generators, and not the CPU's."""

    def synchronize(self) -> None: ...

    def current_stream(self) -> torch.Stream | None: ...

    def restore(self, stream: torch.Stream | None) -> None:
        """After a case, go back to this device and to `stream`."""

    def delay(self, cycles: int) -> None:
        """Keep the current stream busy for about so many cycles, and return at once."""

    def race_checker(self) -> AbstractContextManager[Any] | None:
        """What gives a `RaceCheck`, as the simulator can. Without it, delays make races show."""

    def granularity(self) -> Granularity: ...

    def allocated(self) -> tuple[int, int]:
        """The bytes in live tensors, and their peak. It must not wait for the device."""

    def reserved(self) -> int:
        """The bytes that the allocator holds, its cache included."""

    def reset_peak(self) -> None: ...

    def empty_cache(self) -> None:
        """Give back all that no tensor holds, such as the workspaces of a BLAS library."""
