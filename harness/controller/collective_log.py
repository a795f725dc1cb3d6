"""Line up the ranks' collectives, and find where they part."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from fsdp_conformance.harness.protocol.collective import Collective

_CONTEXT = 3


def name_ranks(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    return f"rank{'s' * (len(listed) > 1)} {', '.join(map(str, listed))}"


@dataclass
class _Line:
    """The calls on one channel that not all of its ranks have issued yet."""

    group: str
    pending: dict[int, deque[Collective]]
    matched: int = 0
    recent: deque[Collective] = field(default_factory=lambda: deque(maxlen=_CONTEXT))

    def heads(self) -> dict[int, Collective]:
        return {rank: queue[0] for rank, queue in self.pending.items() if queue}

    def disagrees(self) -> bool:
        return len({head.signature for head in self.heads().values()}) > 1

    def absent(self) -> set[int]:
        return {rank for rank, queue in self.pending.items() if not queue}

    def describe(self, finished: Collection[int]) -> str:
        calls: dict[str, list[int]] = {}
        for rank, queue in self.pending.items():
            idle = "finished without it" if rank in finished else "has not issued it"
            calls.setdefault(str(queue[0]) if queue else idle, []).append(rank)
        group = "the default group" if self.group == "0" else f"group '{self.group}'"
        lines = [f"collective {self.matched + 1} on {group} ({name_ranks(self.pending)}):"]
        lines += [f"  {name_ranks(ranks)}: {call}" for call, ranks in calls.items()]
        if self.recent:
            lines += ["  before that they agreed on:", *(f"    {each}" for each in self.recent)]
        return "\n".join(lines)


class CollectiveLog:
    """One case's collectives. Those that all ranks agree on are dropped as they come."""

    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}
        self._takes_any_sender: set[int] = set()
        self._lost_track = False
        self.issued: Counter[int] = Counter()
        """How many calls each rank has made."""

    def add(self, rank: int, call: Collective) -> None:
        self.issued[rank] += 1
        if call.op == "recv_any":
            self._takes_any_sender.add(rank)
            return
        if rank not in call.ranks:
            self._lost_track = True
            return
        line = self._lines.get(call.channel)
        if line is None:
            line = _Line(call.group, {member: deque() for member in call.ranks})
            self._lines[call.channel] = line
        line.pending[rank].append(call)
        if not line.absent() and not line.disagrees():
            line.recent.append(line.pending[call.ranks[0]][0])
            line.matched += 1
            for queue in line.pending.values():
                queue.popleft()

    def _open_lines(self) -> list[_Line]:
        return [
            line
            for line in self._lines.values()
            if (heads := line.heads().values())
            and not any(
                call.op == "send" and call.ranks[1] in self._takes_any_sender for call in heads
            )
        ]

    def is_balanced(self) -> bool:
        """Whether every call is known to have been matched by all of its ranks."""
        return not (self._lost_track or self._takes_any_sender or self._open_lines())

    def disagreement(self) -> str | None:
        """The place where two ranks issued different calls, if there is one."""
        return next((line.describe(()) for line in self._open_lines() if line.disagrees()), None)

    def awaited(self) -> dict[int, set[int]]:
        """For each rank that is ahead, the ranks that have yet to join one of its calls."""
        awaited: dict[int, set[int]] = {}
        for line in self._open_lines():
            for rank in line.heads():
                awaited.setdefault(rank, set()).update(line.absent())
        return awaited

    def stranded(self, finished: Collection[int]) -> set[int]:
        """The ranks with a call that can never end, since a rank that it needs has finished."""
        return {rank for rank, absent in self.awaited().items() if absent.intersection(finished)}

    def circle(self, among: Collection[int]) -> set[int]:
        """Those of `among` that wait, in the end, on each other."""
        awaited = self.awaited()
        ranks = set(among)
        while free := {rank for rank in ranks if not awaited.get(rank, set()) & ranks}:
            ranks -= free
        return ranks

    def describe(self, finished: Collection[int]) -> str:
        """Every call that some rank has yet to join."""
        return "\n".join(line.describe(finished) for line in self._open_lines()[:8])
