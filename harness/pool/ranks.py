"""A set of live ranks, and everything that arrives from them."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence

from fsdp_conformance.harness.messages import Fork, Seats
from fsdp_conformance.harness.nodes.remote import Node
from fsdp_conformance.harness.pool.ledger import Ledger
from fsdp_conformance.harness.pool.rank import LocalRank, Rank
from fsdp_conformance.harness.pool.template import Template, TemplateError
from fsdp_conformance.harness.target import place_ranks


class Ranks(list[Rank]):
    """The ranks of one world. On a node that only supplies ranks, its own part of them."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._directory = tempfile.mkdtemp(prefix="pool-", dir=template.scratch)
        self._local: list[LocalRank] = []
        self._nodes: list[Node] = []
        self._poller = select.poll()
        self._readers: dict[int, Callable[[], bool]] = {}
        self.watch(template.channel.fileno(), template.poll)

    def fork(self, seats: Seats, leased: Sequence[int]) -> list[LocalRank]:
        """Start this node's ranks."""
        store = os.path.join(self._directory, "store")
        indices = place_ranks(leased, len(seats.ranks)) if leased else seats.ranks
        for number, index in zip(seats.ranks, indices, strict=True):
            order = Fork(number, seats.size, index, store, len(seats.ranks), seats.meeting)
            rank = LocalRank(self._template, order)
            self.append(rank)
            self._local.append(rank)
            self.watch(rank.channel.fileno(), rank.receive)
            for pipe in rank.pipes:
                self.watch(pipe.descriptor, pipe.read)
        return self._local

    def invite(self, node: Node, seats: Seats) -> None:
        """Have another node start its ranks."""
        self._nodes.append(node)
        self.watch(node.channel.fileno(), node.poll)
        self.extend(node.seat(seats))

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

    def update(self, ledger: Ledger) -> bool:
        """Enter the collectives logged since the last call, and say whether there were any."""
        calls = [(rank.number, call) for rank in self for call in rank.new_collectives()]
        for number, call in calls:
            ledger.add(number, call)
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
        for node in self._nodes:
            self._poller.unregister(node.channel.fileno())
        for rank in self._local:
            rank.kill()
        with contextlib.suppress(TemplateError):
            # A device is free only once its process is gone.
            self.listen_until(lambda: all(rank.exit_code is not None for rank in self._local), 30)
        for rank in self._local:
            rank.close()
        shutil.rmtree(self._directory, ignore_errors=True)
        for node in self._nodes:
            node.clear()
