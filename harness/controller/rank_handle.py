"""One rank, as pytest's process sees it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence

from fsdp_conformance.harness.controller.fork_server import ForkServer
from fsdp_conformance.harness.controller.output import Output, Pipe
from fsdp_conformance.harness.protocol.channel import Channel, Message
from fsdp_conformance.harness.protocol.codec import decode
from fsdp_conformance.harness.protocol.collective import Collective
from fsdp_conformance.harness.protocol.messages.base import Ready
from fsdp_conformance.harness.protocol.messages.fork_server import Fork
from fsdp_conformance.harness.protocol.messages.ranks import Done, Ended, Observed, ToRank
from fsdp_conformance.harness.protocol.processes import DUMP_STACKS, RankFiles, read_all


class RankHandle(ABC):
    """A process on any node, and what it has said during the current case."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.stdout, self.stderr = Output(), Output()
        self.begin()

    def begin(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.ended: Ended | None = None
        self.done: Done | None = None
        self.ready: Ready | None = None
        self.observed: list[Observed] = []
        self.wants_terminal = False

    def take(self, message: Message) -> None:
        match message:
            case Ended():
                if not (self.ended and self.ended.traceback):
                    self.ended = message
            case Observed():
                self.observed.append(message)
            case Done():
                self.done = message
            case Ready():
                self.ready = message
            case _:
                self.wants_terminal = True

    @property
    def finished(self) -> bool:
        """It will log no more collectives in this case."""
        return bool(self.ended or self.done) or self.exit_code is not None

    def new_collectives(self) -> list[Collective]:
        return decode(b"[" + b",".join(self.new_log().splitlines()) + b"]", list[Collective])

    @property
    @abstractmethod
    def exit_code(self) -> int | None: ...

    @abstractmethod
    def send(self, message: ToRank, descriptors: Sequence[int] = ()) -> None: ...

    @abstractmethod
    def new_log(self) -> bytes:
        """The whole lines that its log of collectives has gained since the last call."""

    @abstractmethod
    def stacks(self) -> str: ...

    @abstractmethod
    def ask_for_stacks(self) -> None: ...


def _memory_file(name: str, owner: contextlib.ExitStack) -> int:
    descriptor = os.memfd_create(name)
    owner.callback(os.close, descriptor)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor


def _pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> Pipe:
    pipe = Pipe()
    reader.callback(os.close, pipe.descriptor)
    writer.callback(os.close, pipe.rank_end)
    return pipe


class LocalRank(RankHandle):
    def __init__(self, server: ForkServer, order: Fork) -> None:
        self._server = server
        with contextlib.ExitStack() as kept, contextlib.ExitStack() as handed_over:
            self._collectives = _memory_file("collectives", kept)
            self._stacks = _memory_file("stacks", kept)
            super().__init__(order.rank)
            ours, theirs = socket.socketpair()
            self.channel = Channel(kept.enter_context(ours))
            handed_over.enter_context(theirs)
            self.pipes = self.stdout, self.stderr = (
                _pipe(kept, handed_over),
                _pipe(kept, handed_over),
            )
            ends = (theirs.fileno(), self.pipes[0].rank_end, self.pipes[1].rank_end)
            self._pid = server.fork(order, RankFiles(*ends, self._collectives, self._stacks))
            self._files = kept.pop_all()

    def begin(self) -> None:
        super().begin()
        self._read = 0
        os.ftruncate(self._collectives, 0)

    @property
    def exit_code(self) -> int | None:
        return self._server.exits.get(self._pid)

    def send(self, message: ToRank, descriptors: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # The fork server reports its death.
            self.channel.send(message, descriptors)

    def receive(self) -> bool:
        alive = self.channel.fill()
        while self.channel.inbox:
            self.take(self.channel.inbox.popleft())
        return alive

    def new_log(self) -> bytes:
        whole, newline, _ = read_all(self._collectives, self._read).rpartition(b"\n")
        self._read += len(whole + newline)
        return whole + newline

    def stacks(self) -> str:
        return read_all(self._stacks).decode(errors="replace")

    def ask_for_stacks(self) -> None:
        os.ftruncate(self._stacks, 0)
        self._server.signal(self._pid, DUMP_STACKS)

    def kill(self) -> None:
        self._server.signal(self._pid, signal.SIGKILL)

    def close(self) -> None:
        self._server.exits.pop(self._pid, None)
        self._files.close()
