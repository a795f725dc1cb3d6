"""A node other than the first: it collects the tests itself, and then serves the first one."""

from __future__ import annotations

import contextlib
import os
import signal
from typing import NoReturn

import pytest
from msgspec.structs import replace

from fsdp_conformance.harness.controller.fork_server import ForkServerError
from fsdp_conformance.harness.controller.leases import Lease
from fsdp_conformance.harness.controller.link import Link
from fsdp_conformance.harness.controller.rank_handle import LocalRank
from fsdp_conformance.harness.controller.rank_set import RankSet
from fsdp_conformance.harness.plugin.collection import Collection
from fsdp_conformance.harness.plugin.session import Session
from fsdp_conformance.harness.protocol.channel import Message
from fsdp_conformance.harness.protocol.messages.base import Ready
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
from fsdp_conformance.harness.protocol.messages.ranks import (
    CheckGroup,
    FromRank,
    Run,
    Settle,
    Terminal,
    ToRank,
)
from fsdp_conformance.harness.protocol.processes import item_key
from fsdp_conformance.harness.report.text import inert

_TICK = 0.02
_NO_TERMINAL = Terminal(False, "only the first node's ranks can have the terminal")


class NodeAgent:
    """The plugin that does so. The first node names cases by id, and never sends code."""

    def __init__(self, session: Session, collection: Collection) -> None:
        self._session = session
        self._collection = collection
        self._link: Link | None = None
        self._lease: Lease | None = None
        self._stacks: dict[int, str] = {}
        self._farewell = Goodbye("its pytest ended early; see that node's output")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        signal.signal(signal.SIGTERM, self._stop)
        (self._link,) = self._session.links.values()

    def _stop(self, *_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._farewell = Goodbye("its torchrun agent has ended, or has stopped it")
        self._say(self._farewell)
        raise KeyboardInterrupt("SIGTERM")

    def pytest_unconfigure(self) -> None:
        if self._link:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self._say(self._farewell)
            self._link.close()

    def _say(self, message: Message) -> None:
        assert self._link
        with contextlib.suppress(OSError):
            self._link.channel.send(message)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> NoReturn:
        cases = self._collection.cases
        self._keys = {name: item_key(case.test) for name, case in cases.items()}
        try:
            self._session.fork_server.collect(list({str(c.path): 0 for c in cases.values()}))
            self._session.say("this node supplies ranks; the first node has the results")
            self._empty()
            self._serve()
        except ForkServerError as error:
            self._farewell = Goodbye(str(error))
            pytest.exit(inert(str(error)), pytest.ExitCode.INTERNAL_ERROR)

    def _empty(self) -> None:
        assert self._link
        self._ranks = RankSet(self._session.fork_server)
        self._ranks.watch(self._link.channel.fileno(), self._receive)
        self._serving: dict[int, LocalRank] = {}
        self._stacks.clear()

    def _receive(self) -> bool:
        assert self._link
        if not self._link.channel.fill():
            self._link.channel.inbox.append(
                Goodbye(f"the first node was lost: {self._link.problem}")
            )
        return True

    def _serve(self) -> NoReturn:
        assert self._link
        inbox = self._link.channel.inbox
        while True:
            self._ranks.listen(_TICK)
            for rank in list(self._serving.values()):
                self._report(rank)
            while inbox:
                self._obey(inbox.popleft())

    def _obey(self, message: Message) -> None:
        match message:
            case Introduce():
                self._say(self._session.hello)
            case StartRanks():
                self._start_ranks(message)
                self._say(Ready())
            case StopRanks():
                self._ranks.close()
                if self._lease:
                    self._lease.close()
                self._lease = None
                self._empty()
                self._say(Ready())
            case CheckPath(path):
                self._say(PathChecked(os.path.exists(path)))
            case Relay(number, inner) if number in self._serving:
                self._pass_on(self._serving[number], inner)
            case ShowStacks(number) if number in self._serving:
                self._stacks.pop(number, None)
                self._serving[number].ask_for_stacks()
            case Goodbye(reason, code):
                pytest.exit(inert(reason), code)

    def _start_ranks(self, start: StartRanks) -> None:
        target = self._session.hello.target
        if target.devices and start.ranks:
            waiting = f"waiting for {target.device} devices, which others hold"
            count = target.devices_for(len(start.ranks))
            self._lease = Lease(target.devices, count, lambda: self._session.say(waiting))
        started = self._ranks.fork(start, self._lease.indices if self._lease else [])
        self._serving = {rank.number: rank for rank in started}

    def _pass_on(self, rank: LocalRank, message: ToRank) -> None:
        if isinstance(message, Run):
            rank.begin()
            rank.send(replace(message, key=self._keys.get(message.case, message.case)))
        elif isinstance(message, Settle | CheckGroup):
            rank.send(message)

    def _report(self, rank: LocalRank) -> None:
        """What the rank has said is read before its log, so that the log is whole by then."""
        if rank.wants_terminal:
            rank.send(_NO_TERMINAL)
        said: list[FromRank] = list(filter(None, (rank.ended, rank.done, rank.ready)))
        rank.forget()
        stacks, known = rank.stacks(), self._stacks.get(rank.number, "")
        self._stacks[rank.number] = stacks
        update = RankUpdate(
            rank.number,
            collectives=rank.new_log().decode(),
            stdout=rank.stdout.take(),
            stderr=rank.stderr.take(),
            stacks="" if stacks == known else stacks,
            said=said,
            exit_code=rank.exit_code,
        )
        if update != RankUpdate(rank.number):
            self._say(update)
        if update.exit_code is not None:
            del self._serving[rank.number]
