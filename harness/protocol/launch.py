"""What torchrun tells the process that it has started."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

MARK = "TORCHELASTIC_RUN_ID"
_LOOPBACK = ("localhost", "127.", "::1")


@dataclass(frozen=True)
class Launch:
    node: int
    nodes: int
    spare: bool
    """Another process on this node supplies its ranks."""
    processes: int
    """How many torchrun has started, on all nodes."""
    host: str
    port: int
    prefix: str
    """Keeps our keys apart from torchrun's, and from those of an earlier attempt."""
    agent_store: bool
    """torchrun hosts the store. If not, the first node must."""

    @classmethod
    def detect(cls) -> Launch | None:
        given = os.environ
        if not given.get(MARK):
            return None
        try:
            return cls(
                node=int(given["GROUP_RANK"]),
                nodes=int(given["GROUP_WORLD_SIZE"]),
                spare=int(given["LOCAL_RANK"]) > 0,
                processes=int(given["WORLD_SIZE"]),
                host=given["MASTER_ADDR"],
                port=int(given["MASTER_PORT"]),
                prefix=f"fsdp-conformance/{given[MARK]}/{given['TORCHELASTIC_RESTART_COUNT']}",
                agent_store=given.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            )
        except (KeyError, ValueError) as error:
            raise pytest.UsageError(
                f"{MARK} is set, but the rest is not as torchrun sets it: {error}"
            ) from error

    @property
    def leaves_the_machine(self) -> bool:
        return self.nodes > 1 and not self.host.startswith(_LOOPBACK)

    def connect(self, seconds: float, *, serve: bool = False, room: str = "") -> Store:
        """A connection of its own to the store. `seconds` bounds each wait, and `room` the keys."""
        from torch._C._distributed_c10d import PrefixStore, TCPStore

        timeout = timedelta(seconds=seconds)
        store = TCPStore(self.host, self.port, None, serve, timeout, wait_for_workers=False)
        return PrefixStore(f"{self.prefix}/{room}", store)


def divide(world_size: int, nodes: int) -> list[list[int]]:
    """Each node's ranks: runs of nearly equal length, so that a hybrid shards within a node."""
    ranks = range(world_size)
    used = min(nodes, world_size)
    return [[rank for rank in ranks if rank * used // world_size == node] for node in range(nodes)]
