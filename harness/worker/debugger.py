"""pdb on a rank, talking through pytest's own terminal."""

from __future__ import annotations

import pdb
import sys
from types import TracebackType

from fsdp_conformance.harness.protocol.channel import Channel
from fsdp_conformance.harness.protocol.messages.ranks import Terminal, WantsTerminal
from fsdp_conformance.harness.signals import HarnessError


class Debugger:
    """In each case, the first rank to ask gets the terminal, and the others run on."""

    def __init__(self, channel: Channel, rank: int, only_rank: int | None) -> None:
        self._channel = channel
        self._rank = rank
        self._may_stop = only_rank in (None, rank)

        def stop(*_: object, **__: object) -> None:
            if session := self._open():
                session.set_trace(sys._getframe(1))

        sys.breakpointhook = pdb.set_trace = stop

    def post_mortem(self, traceback: TracebackType) -> None:
        if session := self._open():
            session.reset()
            session.interaction(None, traceback)

    def _open(self) -> pdb.Pdb | None:
        if not self._may_stop:
            return None
        self._channel.send(WantsTerminal())
        answer = self._channel.receive()
        assert isinstance(answer, Terminal)
        if answer.problem:
            raise HarnessError(answer.problem)
        if not answer.granted:
            return None
        stdin, stdout = self._channel.take_descriptors(2)
        # Unbuffered, so that input meant for a later stop is not swallowed by this one.
        session = pdb.Pdb(stdin=_Lines(stdin), stdout=open(stdout, "w"), nosigint=True)  # type: ignore[arg-type]  # noqa: SIM115
        session.prompt = f"(Pdb rank {self._rank}) "
        return session


class _Lines:
    def __init__(self, descriptor: int) -> None:
        self._file = open(descriptor, "rb", buffering=0)  # noqa: SIM115

    def readline(self) -> str:
        return self._file.readline().decode(errors="replace")
