"""A set of live ranks, and everything that arrives from them."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence

from fsdp_conformance.harness.controller.collective_log import CollectiveLog
from fsdp_conformance.harness.controller.fork_server import ForkServer, ForkServerError
from fsdp_conformance.harness.controller.rank_handle import LocalRank, RankHandle
from fsdp_conformance.harness.controller.remote import RemoteNode
from fsdp_conformance.harness.protocol.messages.fork_server import Fork
from fsdp_conformance.harness.protocol.messages.nodes import StartRanks
from fsdp_conformance.harness.protocol.target import place_ranks


class RankSet(list[RankHandle]):
    """The ranks of one world. On a node that only supplies ranks, its own part of them."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._directory = tempfile.mkdtemp(prefix="pool-", dir=server.scratch)
        self._local: list[LocalRank] = []
        self._nodes: list[RemoteNode] = []
        self._poller = select.poll()
        self._readers: dict[int, Callable[[], bool]] = {}
        self.watch(server.channel.fileno(), server.poll)

    def fork(self, start: StartRanks, leased: Sequence[int]) -> list[LocalRank]:
        """Start this node's ranks."""
        store = os.path.join(self._directory, "store")
        indices = place_ranks(leased, len(start.ranks)) if leased else start.ranks
        for number, index in zip(start.ranks, indices, strict=True):
            order = Fork(number, start.size, index, store, len(start.ranks), start.rendezvous)
            rank = LocalRank(self._server, order)
            self.append(rank)
            self._local.append(rank)
            self.watch(rank.channel.fileno(), rank.receive)
            for pipe in rank.pipes:
                self.watch(pipe.descriptor, pipe.read)
        return self._local

    def invite(self, node: RemoteNode, start: StartRanks) -> None:
        """Have another node start its ranks."""
        self._nodes.append(node)
        self.watch(node.channel.fileno(), node.poll)
        self.extend(node.start_ranks(start))

    def watch(self, descriptor: int, read: Callable[[], bool]) -> None:
        self._poller.register(descriptor, select.POLLIN)
        self._readers[descriptor] = read

    def listen(self, seconds: float) -> None:
        """Take in what arrives first, waiting at most `seconds`."""
        for descriptor, _ in self._poller.poll(seconds * 1000):
            if not self._readers[descriptor]():
                self._poller.unregister(descriptor)

    def listen_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self.listen(min(left, 0.05))
        return True

    def update(self, log: CollectiveLog) -> bool:
        """Enter the collectives logged since the last call, and say whether there were any."""
        calls = [(rank.number, call) for rank in self for call in rank.new_collectives()]
        for number, call in calls:
            log.add(number, call)
        return bool(calls)

    def dump_stacks(self, numbers: Iterable[int]) -> dict[int, str]:
        """What these ranks' threads are doing now."""
        asked = [self[number] for number in numbers if self[number].exit_code is None]
        for rank in asked:
            rank.ask_for_stacks()
        self.listen_until(lambda: all(rank.stacks() for rank in asked), 1.0)
        self.listen_until(bool, 0.05)  # A dump is written a word at a time.
        return {rank.number: rank.stacks() for rank in asked}

    def close(self) -> None:
        """Kill the ranks. They hold nothing worth a teardown, and a teardown can hang."""
        with contextlib.ExitStack() as afterwards:
            for node in self._nodes:
                self._poller.unregister(node.channel.fileno())
                afterwards.callback(node.clear)
            afterwards.callback(shutil.rmtree, self._directory, ignore_errors=True)
            for rank in self._local:
                rank.kill()
                afterwards.callback(rank.close)
            # A device is free only once its process is gone.
            with contextlib.suppress(ForkServerError):
                self.listen_until(lambda: all(r.exit_code is not None for r in self._local), 30)
