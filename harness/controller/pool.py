"""Warm ranks that run case after case, and are replaced unless they prove clean."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace

from fsdp_conformance.harness.controller.diagnosis import (
    with_exhaustion,
    with_memory_fault,
)
from fsdp_conformance.harness.controller.fork_server import ForkServer, ForkServerError
from fsdp_conformance.harness.controller.leases import Lease
from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.controller.rank_handle import RankHandle
from fsdp_conformance.harness.controller.rank_set import RankSet
from fsdp_conformance.harness.controller.remote import NodeLost, RemoteNode
from fsdp_conformance.harness.controller.watchdog import Watchdog, await_ready
from fsdp_conformance.harness.protocol.launch import divide
from fsdp_conformance.harness.protocol.messages.nodes import StartRanks
from fsdp_conformance.harness.protocol.messages.ranks import CheckGroup, Run
from fsdp_conformance.harness.protocol.target import Target, shared_shortage
from fsdp_conformance.harness.signals import ErrorKind
from fsdp_conformance.harness.spec.status import FAULTS, Status

_START_SECONDS = 10
"""Time for ranks to start, on top of a case's deadline."""
_CHECK_SECONDS = 60
"""Time for the group's first collectives, in which NCCL connects, unless a case has less."""
_BROKEN = (
    "No library was involved: the machine, its driver or the backend is at fault. For NCCL, run "
    "`fsdp-conformance doctor` with NCCL_DEBUG=INFO. NCCL_P2P_DISABLE=1 avoids broken peer-to-peer "
    "links, and a container needs enough shared memory, as from --shm-size=1g."
)


def stopped_by(error: ForkServerError) -> Outcome:
    problem = str(error) if isinstance(error, NodeLost) else f"ranks cannot start: {error}"
    return Outcome(Status.ERROR, problem, fatal=True)


class Pool:
    """At most one world at a time, so that a pool never waits for devices while it holds some."""

    def __init__(
        self,
        server: ForkServer,
        target: Target,
        *,
        timeout: float,
        isolate: bool,
        say: Callable[[str], None],
        lend: Callable[[RankHandle, bool], None],
        nodes: Sequence[RemoteNode] = (),
    ) -> None:
        self._nodes = nodes
        self._server = server
        self._target = target
        self._timeout = timeout
        self._isolate = isolate
        self._say = say
        self._lend = lend
        self._ranks: RankSet | None = None
        self._lease: Lease | None = None
        self._size = 0
        self.starts = 0
        """How often ranks were started. A case that raises it has had fresh ones."""

    def run(self, order: Run, size: int, deadlines: int = 1) -> Outcome:
        """The case may take so many times the usual deadline."""
        shares = divide(size, 1 + len(self._nodes))
        try:
            problem = self._shortage(shares) or self._prepare(size, shares)
            return problem or self._run(order, deadlines * self._timeout)
        except ForkServerError as error:
            self.close()
            return stopped_by(error)
        except BaseException:  # Such as a plugin's timeout. The ranks may still be in this case.
            self.close()
            raise

    def _shortage(self, shares: list[list[int]]) -> Outcome | None:
        targets = [self._target, *(node.target for node in self._nodes)]
        for node, (target, share) in enumerate(zip(targets, shares, strict=True)):
            if shortage := target.shortage(len(share)):
                where = f"on node {node}, " if self._nodes else ""
                return Outcome(Status.NOT_RUN, where + shortage, kinds=[ErrorKind.TOO_FEW_DEVICES])
        if self._nodes and (shortage := shared_shortage(targets, [*map(len, shares)])):
            return Outcome(Status.NOT_RUN, shortage, kinds=[ErrorKind.TOO_FEW_DEVICES])
        return None

    def _prepare(self, size: int, shares: list[list[int]]) -> Outcome | None:
        if size != self._size or (self._lease and self._lease.should_give_way()):
            self.close()
        self._size = size
        if self._ranks:
            self._ranks.listen(0)
            if all(rank.exit_code is None for rank in self._ranks):
                return None
            self._stop_ranks()  # One died between cases, which is not this case's doing.
        if self._target.devices and not self._lease:
            count = self._target.devices_for(len(shares[0]))
            waiting = f"waiting for {count} {self._target.device} devices, which others hold"
            self._lease = Lease(self._target.devices, count, lambda: self._say(waiting))
        # One accident at start-up costs this case. A second in a row is no accident.
        accident = self._start(shares)
        if accident and not accident.fatal and (again := self._start(shares)):
            return again if again.fatal else _fatal(accident)
        return accident

    def _start(self, shares: list[list[int]]) -> Outcome | None:
        rendezvous = uuid.uuid4().hex if self._nodes else ""
        own, *others = (StartRanks(self._size, share, rendezvous) for share in shares)
        self._ranks = ranks = RankSet(self._server)
        self.starts += 1
        ranks.fork(own, self._lease.indices if self._lease else [])
        for node, start in zip(self._nodes, others, strict=True):
            ranks.invite(node, start)
        accident = await_ready(ranks, self._timeout + _START_SECONDS, "starting")
        outcome = accident or self._check_group(ranks)
        output = _take_output(ranks)
        if outcome is None:
            return None
        self._stop_ranks()
        outcome = replace(outcome, output=output)
        return outcome if accident else _fatal(outcome)

    def _check_group(self, ranks: RankSet) -> Outcome | None:
        for rank in ranks:
            rank.forget()
            rank.send(CheckGroup())
        seconds = min(self._timeout + _START_SECONDS, _CHECK_SECONDS)
        doing = f"checking an all-reduce and an all-gather over {self._target.backend}"
        outcome = await_ready(ranks, seconds, doing)
        return outcome and replace(outcome, details=f"{_BROKEN}\n\n{outcome.details}")

    def _run(self, order: Run, timeout: float) -> Outcome:
        ranks = self._ranks
        assert ranks
        watchdog = Watchdog(ranks, timeout, self._lend)
        outcome = watchdog.run(order)
        done = {rank.number: rank.done for rank in ranks if rank.done}
        outcome = replace(outcome, output=_take_output(ranks), done=done, replaced=_caveat(ranks))
        outcome = _with_observations(outcome, ranks[0])
        if outcome.status in FAULTS:
            stderr = {each.number: outcome.output.get(_title("stderr", each), "") for each in ranks}
            outcome = with_exhaustion(with_memory_fault(outcome, ranks, stderr), ranks, stderr)
        # A GPU is of no more use to a process after a memory fault.
        if outcome.status == Status.FAILED and not (outcome.memory_fault or self._isolate):
            watchdog.recover()
            _take_output(ranks)  # It belongs to no case.
        if self._isolate or _caveat(ranks) or not all(rank.ready for rank in ranks):
            self._stop_ranks()
        return outcome

    def _stop_ranks(self) -> None:
        ranks, self._ranks = self._ranks, None
        if ranks is not None:
            ranks.close()

    def close(self) -> None:
        """Stop the ranks and give the devices back. The pool can be used again."""
        with contextlib.suppress(NodeLost):  # The next case, if there is one, finds out.
            self._stop_ranks()
        lease, self._lease = self._lease, None
        if lease:
            lease.close()


def _fatal(accident: Outcome) -> Outcome:
    summary = f"ranks cannot start: {accident.summary}"
    return replace(accident, status=Status.ERROR, summary=summary, fatal=True)


def _with_observations(outcome: Outcome, rank: RankHandle) -> Outcome:
    return replace(
        outcome,
        circumstances=sorted(each for told in rank.observed for each in told.circumstances),
        capabilities=[each for told in rank.observed for each in told.capabilities],
    )


def _caveat(ranks: RankSet) -> str:
    return max(rank.ready.caveat if rank.ready else "" for rank in ranks)


def _title(stream: str, rank: RankHandle) -> str:
    return f"{stream} rank {rank.number}"


def _take_output(ranks: RankSet) -> dict[str, str]:
    output = {}
    for rank in ranks:
        output[_title("stdout", rank)] = rank.stdout.take()
        output[_title("stderr", rank)] = rank.stderr.take()
    return {title: text for title, text in output.items() if text}
