"""The first node's handles on the other nodes and on their ranks."""

from __future__ import annotations

import contextlib
import select
import time
from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from fsdp_conformance.harness.controller.fork_server import ForkServerError
from fsdp_conformance.harness.controller.link import Link
from fsdp_conformance.harness.controller.rank_handle import RankHandle
from fsdp_conformance.harness.protocol.channel import Message
from fsdp_conformance.harness.protocol.messages.fork_server import Hello
from fsdp_conformance.harness.protocol.messages.nodes import (
    CheckPath,
    Goodbye,
    Introduce,
    PathChecked,
    RankUpdate,
    Relay,
    ShowStacks,
    StartRanks,
    StopRanks,
)
from fsdp_conformance.harness.protocol.messages.ranks import Ended, ToRank
from fsdp_conformance.harness.protocol.target import Target


class NodeLost(ForkServerError):
    """The run cannot go on; the message names the node and the cause."""


class RemoteNode:
    def __init__(self, name: str, link: Link) -> None:
        self.name = name
        self.channel = link.channel
        self.ranks: dict[int, RemoteRank] = {}
        self._link = link
        self._lost = ""
        self._owes_answer = False

    def send(self, message: Message) -> None:
        with contextlib.suppress(ConnectionError):
            self.channel.send(message)

    def poll(self) -> bool:
        """Read what has arrived, and hand each rank its update. Raises if the node is gone."""
        if not (self._lost or self.channel.fill()):
            self._lost = self._link.problem
        for message in list(self.channel.inbox):
            if isinstance(message, Goodbye):
                self._lost = message.reason
            elif isinstance(message, RankUpdate):
                self.channel.inbox.remove(message)
                if rank := self.ranks.get(message.rank):
                    rank.hear(message)
        if self._lost:
            raise NodeLost(f"{self.name} was lost: {self._lost}")
        return True

    def _ask(self, message: Message) -> Message:
        self._catch_up()
        self._owes_answer = True
        self.send(message)
        return self._answer()

    def _catch_up(self) -> None:
        """Drop the answer for which an exception has cut the wait short, and all before it."""
        if self._owes_answer:
            self._answer()

    def _answer(self) -> Message:
        """There is no deadline, since the node may wait for its devices. The link has one."""
        while self._lost or not self.channel.inbox:
            if self._lost or select.select([self.channel], [], [])[0]:
                self.poll()
        self._owes_answer = False
        return self.channel.inbox.popleft()

    @cached_property
    def target(self) -> Target:
        """The node's devices."""
        hello = self._ask(Introduce())
        assert isinstance(hello, Hello)
        return hello.target

    def start_ranks(self, start: StartRanks) -> list[RemoteRank]:
        self._catch_up()
        self.ranks = {number: RemoteRank(number, self) for number in start.ranks}
        self._ask(start)
        return list(self.ranks.values())

    def clear(self) -> None:
        """Stop the node's ranks. Its answer shows that no failure so far came from losing it."""
        self.ranks = {}
        self._ask(StopRanks())

    def sees(self, path: str) -> bool:
        return self._ask(CheckPath(path)) == PathChecked(True)

    def close(self, code: int) -> None:
        self.send(Goodbye("the run is over", code))
        self._link.close()


class RemoteRank(RankHandle):
    def __init__(self, number: int, node: RemoteNode) -> None:
        self._node = node
        self._exit_code: int | None = None
        self._stacks = ""
        super().__init__(number)

    def begin(self) -> None:
        super().begin()
        self._log = b""

    def hear(self, update: RankUpdate) -> None:
        self._log += update.collectives.encode()
        self._stacks = update.stacks or self._stacks
        self.stdout.add(update.stdout.encode())
        self.stderr.add(update.stderr.encode())
        for message in update.said:
            # Another machine's clock says nothing about which error came first.
            if isinstance(message, Ended):
                message = replace(message, when=time.monotonic())
            self.take(message)
        self._exit_code = update.exit_code

    @property
    def exit_code(self) -> int | None:
        return self._exit_code

    def send(self, message: ToRank, descriptors: Sequence[int] = ()) -> None:
        self._node.send(Relay(self.number, message))

    def new_log(self) -> bytes:
        log, self._log = self._log, b""
        return log

    def stacks(self) -> str:
        return self._stacks

    def ask_for_stacks(self) -> None:
        self._stacks = ""
        self._node.send(ShowStacks(self.number))
