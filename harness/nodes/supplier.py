"""A node other than the first: it collects the tests itself, and then serves the first one."""

from __future__ import annotations

import contextlib
import os
import signal
from dataclasses import replace
from typing import NoReturn

import pytest

from fsdp_conformance.harness import messages
from fsdp_conformance.harness.messages import Goodbye, Message, News, Run, Seats
from fsdp_conformance.harness.nodes.link import Link
from fsdp_conformance.harness.plugin.collection import Collection
from fsdp_conformance.harness.plugin.stage import Stage
from fsdp_conformance.harness.pool.leases import Lease
from fsdp_conformance.harness.pool.rank import LocalRank
from fsdp_conformance.harness.pool.ranks import Ranks
from fsdp_conformance.harness.pool.template import TemplateError
from fsdp_conformance.harness.processes import item_key

_TICK = 0.02
_NO_TERMINAL = messages.Terminal(False, "only the first node's ranks can have the terminal")


class Supplier:
    """The plugin that does so. The first node names cases by id, and never sends code."""

    def __init__(self, stage: Stage, collection: Collection) -> None:
        self._stage = stage
        self._collection = collection
        self._link: Link | None = None
        self._lease: Lease | None = None
        self._stacks: dict[int, str] = {}
        self._farewell = Goodbye("its pytest ended early; see that node's output")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        signal.signal(signal.SIGTERM, self._stop)
        (self._link,) = self._stage.links.values()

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
            self._stage.template.collect(list({str(c.path): 0 for c in cases.values()}))
            self._stage.say("this node supplies ranks; the first node has the results")
            self._empty()
            self._serve()
        except TemplateError as error:
            self._farewell = Goodbye(str(error))
            pytest.exit(str(error), pytest.ExitCode.INTERNAL_ERROR)

    def _empty(self) -> None:
        assert self._link
        self._ranks = Ranks(self._stage.template)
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
            case messages.Introduce():
                self._say(self._stage.hello)
            case Seats():
                self._seat(message)
                self._say(messages.Ready())
            case messages.Clear():
                self._ranks.close()
                if self._lease:
                    self._lease.close()
                self._lease = None
                self._empty()
                self._say(messages.Ready())
            case messages.Look(path):
                self._say(messages.Seen(os.path.exists(path)))
            case messages.Forward(number, inner) if number in self._serving:
                self._pass_on(self._serving[number], inner)
            case Goodbye(reason, code):
                pytest.exit(reason, code)

    def _seat(self, seats: Seats) -> None:
        target = self._stage.hello.target
        if target.devices and seats.ranks:
            waiting = f"waiting for {target.device} devices, which others hold"
            count = target.devices_for(len(seats.ranks))
            self._lease = Lease(target.devices, count, lambda: self._stage.say(waiting))
        started = self._ranks.fork(seats, self._lease.indices if self._lease else [])
        self._serving = {rank.number: rank for rank in started}

    def _pass_on(self, rank: LocalRank, message: Message) -> None:
        if isinstance(message, messages.ShowStacks):
            self._stacks.pop(rank.number, None)
            rank.ask_for_stacks()
        elif isinstance(message, Run):
            rank.begin()
            rank.send(replace(message, key=self._keys.get(message.case, message.case)))
        elif isinstance(message, messages.Settle | messages.CheckGroup):
            rank.send(message)

    def _report(self, rank: LocalRank) -> None:
        """What the rank has said is read before its log, so that the log is whole by then."""
        if rank.wants_terminal:
            rank.send(_NO_TERMINAL)
        said: list[Message] = list(filter(None, (rank.ended, rank.done, rank.ready)))
        rank.forget()
        stacks, known = rank.stacks(), self._stacks.get(rank.number, "")
        self._stacks[rank.number] = stacks
        news = News(
            rank.number,
            collectives=rank.new_log().decode(),
            stdout=rank.stdout.take(),
            stderr=rank.stderr.take(),
            stacks="" if stacks == known else stacks,
            said=said,
            exit_code=rank.exit_code,
        )
        if news != News(rank.number):
            self._say(news)
        if news.exit_code is not None:
            del self._serving[rank.number]
