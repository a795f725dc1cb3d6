"""A set of live ranks, and everything that arrives from them."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence

from fsdp_conformance.harness.messages import Channel, Done, Ended, Fork, Message, Ready
from fsdp_conformance.harness.pool.ledger import Ledger
from fsdp_conformance.harness.pool.output import Output
from fsdp_conformance.harness.pool.template import Template, TemplateError
from fsdp_conformance.harness.processes import DUMP_STACKS, RankFiles, read_all
from fsdp_conformance.harness.wire import Collective


def _memory_file(name: str) -> int:
    descriptor = os.memfd_create(name)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor


class Rank:
    """One process, and what it has said during the current case."""

    def __init__(self, template: Template, order: Fork) -> None:
        self.number = order.rank
        self._template = template
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self.stdout, self.stderr = Output(), Output()
        self._collectives, self._stacks = _memory_file("collectives"), _memory_file("stacks")
        ends = (theirs.detach(), self.stdout.rank_end, self.stderr.rank_end)
        try:
            self.pid = template.fork(order, RankFiles(*ends, self._collectives, self._stacks))
        finally:
            for descriptor in ends:
                os.close(descriptor)
        self.begin()

    def begin(self) -> None:
        self.ended: Ended | None = None
        self.done: Done | None = None
        self.ready: Ready | None = None
        self.wants_terminal = False
        self._read = 0
        os.ftruncate(self._collectives, 0)

    @property
    def exit_code(self) -> int | None:
        return self._template.exits.get(self.pid)

    @property
    def finished(self) -> bool:
        """It will log no more collectives in this case."""
        return bool(self.ended or self.done) or self.exit_code is not None

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # The template reports its death.
            self.channel.send(message, descriptors)

    def receive(self) -> bool:
        alive = self.channel.fill()
        while self.channel.inbox:
            match message := self.channel.inbox.popleft():
                case Ended():
                    if not (self.ended and self.ended.traceback):
                        self.ended = message
                case Done():
                    self.done = message
                case Ready():
                    self.ready = message
                case _:
                    self.wants_terminal = True
        return alive

    def new_collectives(self) -> list[Collective]:
        whole, newline, _ = read_all(self._collectives, self._read).rpartition(b"\n")
        self._read += len(whole + newline)
        rows = json.loads(b"[" + whole.replace(b"\n", b",") + b"]")
        return [Collective(group, tuple(ranks), *rest) for group, ranks, *rest in rows]

    def stacks(self) -> str:
        return read_all(self._stacks).decode(errors="replace")

    def ask_for_stacks(self) -> None:
        os.ftruncate(self._stacks, 0)
        self._template.signal(self.pid, DUMP_STACKS)

    def close(self) -> None:
        self._template.exits.pop(self.pid, None)
        self.channel.close()
        outputs = (self.stdout.descriptor, self.stderr.descriptor)
        for descriptor in (*outputs, self._collectives, self._stacks):
            os.close(descriptor)


class Ranks(list[Rank]):
    """The ranks of one world."""

    def __init__(self, template: Template, device_indices: Sequence[int]) -> None:
        self._template = template
        self._directory = tempfile.mkdtemp(prefix="pool-", dir=template.scratch)
        store, size = os.path.join(self._directory, "store"), len(device_indices)
        self._poller = select.poll()
        self._readers: dict[int, Callable[[], bool]] = {}
        self._watch(template.channel.fileno(), template.poll)
        for number, index in enumerate(device_indices):
            rank = Rank(template, Fork(number, size, index, store))
            self.append(rank)
            self._watch(rank.channel.fileno(), rank.receive)
            self._watch(rank.stdout.descriptor, rank.stdout.read)
            self._watch(rank.stderr.descriptor, rank.stderr.read)

    def _watch(self, descriptor: int, read: Callable[[], bool]) -> None:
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
        for rank in self:
            self._template.signal(rank.pid, signal.SIGKILL)
        with contextlib.suppress(TemplateError):
            # A device is free only once its process is gone.
            self.listen_until(lambda: all(rank.exit_code is not None for rank in self), 30)
        for rank in self:
            rank.close()
        shutil.rmtree(self._directory, ignore_errors=True)
