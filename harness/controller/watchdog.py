"""Follow the ranks through one case, until it ends or provably never will."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace

from fsdp_conformance.harness.controller.collective_log import CollectiveLog, name_ranks
from fsdp_conformance.harness.controller.diagnosis import diagnose, hang
from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.controller.rank_handle import RankHandle
from fsdp_conformance.harness.controller.rank_set import RankSet
from fsdp_conformance.harness.controller.stacks import is_waiting
from fsdp_conformance.harness.protocol.messages.ranks import Run, Settle
from fsdp_conformance.harness.spec.status import IDLE, Status

_TICK = 0.05
_GRACE = 2.0
"""After one rank fails, how long the others get to fail too, or to tear down."""
_STALL = 2.0
"""How long the logs must stand still before ranks that wait on each other are looked at."""
_SECOND_LOOK = 0.25
_RECOVERY = 5.0
"""After a failure, how long the ranks get to show that they are clean."""


class Watchdog:
    """Watches one case."""

    def __init__(
        self, ranks: RankSet, timeout: float, lend: Callable[[RankHandle, bool], None]
    ) -> None:
        """`lend` answers a rank that asks for the terminal."""
        self._ranks = ranks
        self._timeout = timeout
        self._lend = lend
        self._log = CollectiveLog()
        self._moved = time.monotonic()
        self._deadline = self._moved + timeout
        self._give_up = math.inf
        self._debugged: RankHandle | None = None
        self._settled = False

    def run(self, order: Run) -> Outcome:
        for rank in self._ranks:
            rank.begin()
            rank.send(order)
        outcome = self._follow() or Outcome(Status.PASSED)
        if any(rank.ended and rank.ended.for_all for rank in self._ranks):
            self._ranks.listen_until(lambda: all(rank.done for rank in self._ranks), _GRACE)
            self._ranks.update(self._log)
            self.recover()  # A library may have been cut short, as by a failure.
        elif outcome.status in IDLE | {Status.PASSED} and not self._log.awaited():
            seconds = max(self._deadline - time.monotonic(), _GRACE)
            return self._settle(Settle(), seconds) or outcome
        return outcome

    def recover(self) -> None:
        """After a failure, make the ranks ready again if they prove clean. It changes no result."""
        whole = all(rank.done and rank.done.log_is_whole for rank in self._ranks)
        if whole and self._log.is_balanced() and not self._settled:
            self._settle(Settle(after_failure=True), _RECOVERY)

    def _follow(self) -> Outcome | None:
        ranks, looked = self._ranks, time.monotonic()
        while not all(rank.done or rank.exit_code is not None for rank in ranks):
            ranks.listen(_TICK)
            if self._in_debugger():
                continue
            if (now := time.monotonic()) - looked >= _TICK:
                looked = now
                if outcome := self._look(now):
                    return outcome
        ranks.update(self._log)
        return diagnose(ranks, self._log) or self._stranded()

    def _in_debugger(self) -> bool:
        for rank in self._ranks:
            if rank.wants_terminal:
                rank.wants_terminal = False
                self._debugged = self._debugged or rank
                self._lend(rank, self._debugged is rank)
        if self._debugged and not self._debugged.finished:
            self._moved = time.monotonic()
            self._deadline = self._moved + self._timeout
            return True
        return False

    def _look(self, now: float) -> Outcome | None:
        ranks, log = self._ranks, self._log
        # Who has finished is read before the logs are, so that their logs are whole.
        finished = [rank.number for rank in ranks if rank.finished]
        if ranks.update(log):
            self._moved = now
        if any(rank.ended and rank.ended.for_all for rank in ranks):
            return diagnose(ranks, log)
        if log.disagreement():
            ranks.listen_until(bool, _TICK)  # If the backend aborts on it, that is worth a word.
            return diagnose(ranks, log)
        if any(rank.exit_code is not None for rank in ranks):
            return diagnose(ranks, log)
        if endings := [rank.ended for rank in ranks if rank.ended]:
            # A rank may reach a skip late because it is slow, and that is no fault.
            if any(each.status not in IDLE for each in endings):
                self._give_up = min(self._give_up, now + _GRACE)
            settled = log.stranded(finished) | {rank.number for rank in ranks if rank.done}
            explained = not all(each.peer_lost for each in endings)
            if (explained and len(settled) == len(ranks)) or now > min(
                self._give_up, self._deadline
            ):
                outcome = diagnose(ranks, log)
                if outcome and outcome.status not in IDLE:
                    return outcome
        elif outcome := self._stranded() or self._deadlock(now):
            return outcome
        return self._overdue() if now > self._deadline else None

    def _stranded(self) -> Outcome | None:
        finished = [rank.number for rank in self._ranks if rank.finished]
        if not (waiting := self._log.stranded(finished)):
            return None
        absent = set().union(*self._log.awaited().values()).intersection(finished)
        summary = (
            f"{name_ranks(absent)} finished without a collective that {name_ranks(waiting)} issued"
        )
        return hang(self._ranks, self._log, waiting, summary)

    def _deadlock(self, now: float) -> Outcome | None:
        """Ranks that wait for each other in different groups.

        The logs alone do not prove it, since a call may be asynchronous and its rank just slow.
        """
        if now - self._moved < _STALL or not (
            suspects := self._log.circle(range(len(self._ranks)))
        ):
            return None
        before = self._ranks.dump_stacks(suspects)
        self._ranks.listen_until(bool, _SECOND_LOOK)
        stacks = self._ranks.dump_stacks(suspects)
        self._moved = time.monotonic()
        if self._ranks.update(self._log):
            return None
        stuck = self._log.circle(
            [rank for rank, text in stacks.items() if is_waiting(text) and is_waiting(before[rank])]
        )
        summary = f"deadlock: {name_ranks(stuck)} wait for each other in different collectives"
        return hang(self._ranks, self._log, stuck, summary) if stuck else None

    def _overdue(self) -> Outcome:
        busy = {rank.number for rank in self._ranks if not rank.done}
        # A rank that waits for another is not the cause.
        late = busy.difference(self._log.awaited()) or busy
        summary = f"{name_ranks(late)} did not finish within the deadline of {self._timeout:g} s"
        return replace(hang(self._ranks, self._log, busy, summary), ranks=sorted(late))

    def _settle(self, order: Settle, seconds: float) -> Outcome | None:
        """Let the ranks wait for their devices and reset. Returns what went wrong there."""
        for rank in self._ranks:
            rank.ended = None
            rank.send(order)
        self._settled = True
        return await_ready(self._ranks, seconds, "waiting for the device and cleaning up")


def await_ready(ranks: RankSet, seconds: float, doing: str) -> Outcome | None:
    """Wait until all ranks are ready for a case. Returns what went wrong, if they never are."""

    def broken() -> bool:
        return any(rank.ended or rank.exit_code is not None for rank in ranks)

    ranks.listen_until(lambda: broken() or all(rank.ready for rank in ranks), seconds)
    if broken():
        ranks.listen_until(bool, 2 * _TICK)  # The first cause may arrive just after its echo.
        outcome = diagnose(ranks, CollectiveLog())
        return outcome and replace(outcome, summary=f"while {doing}, {outcome.summary}")
    if late := [rank.number for rank in ranks if not rank.ready]:
        return hang(ranks, CollectiveLog(), late, f"{name_ranks(late)} hung while {doing}")
    return None
