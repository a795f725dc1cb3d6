"""Between the first node and the agent on another."""

from __future__ import annotations

from msgspec import field

from fsdp_conformance.harness.protocol.messages.base import Ready, Tagged
from fsdp_conformance.harness.protocol.messages.fork_server import Hello
from fsdp_conformance.harness.protocol.messages.ranks import FromRank, ToRank


class Introduce(Tagged, frozen=True):
    """The answer is `Hello`."""


class StartRanks(Tagged, frozen=True):
    """Start these ranks of a world. The answer is `Ready`."""

    size: int
    ranks: list[int]
    rendezvous: str


class StopRanks(Tagged, frozen=True):
    """Kill the ranks. The answer is `Ready`."""


class ShowStacks(Tagged, frozen=True):
    """Have a rank write its stacks."""

    rank: int


class Relay(Tagged, frozen=True):
    rank: int
    message: ToRank


class CheckPath(Tagged, frozen=True):
    """Ask whether a path exists there too. The answer is `PathChecked`."""

    path: str


class Goodbye(Tagged, frozen=True):
    """The last message, in either direction."""

    reason: str
    code: int = 2
    """What to exit with."""


class PathChecked(Tagged, frozen=True):
    exists: bool


class RankUpdate(Tagged, frozen=True):
    """All that has come from a rank since the last update."""

    rank: int
    collectives: str = ""
    stdout: str = ""
    stderr: str = ""
    stacks: str = ""
    said: list[FromRank] = field(default_factory=list)
    exit_code: int | None = None


ToNode = Introduce | StartRanks | StopRanks | ShowStacks | Relay | CheckPath | Goodbye
FromNode = Hello | Ready | PathChecked | RankUpdate | Goodbye
