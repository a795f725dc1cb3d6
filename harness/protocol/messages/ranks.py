"""Between pytest and a rank."""

from __future__ import annotations

from msgspec import field

from fsdp_conformance.harness.protocol.messages.base import Ready, Tagged
from fsdp_conformance.harness.signals import ErrorKind
from fsdp_conformance.harness.spec.circumstances import Circumstance
from fsdp_conformance.harness.spec.effects import Effect
from fsdp_conformance.harness.spec.status import Status


class CheckGroup(Tagged, frozen=True):
    """All ranks have joined, so try the default group. The answer is `Ready`."""


class Run(Tagged, frozen=True):
    """Run a test. The answer is `Done`, after `Ended` if it did not pass."""

    key: str
    case: str
    """The case's id, from which another node finds its own key."""
    tmp_path: str | None
    example: str = ""
    """For a test that is searched."""


class Settle(Tagged, frozen=True):
    """The collective logs agree, so it is safe to wait for the device. The answer is `Ready`."""

    after_failure: bool = False
    """The rank must also show that the failure has left no trace."""


class Terminal(Tagged, frozen=True):
    """The answer to `WantsTerminal`. If granted, it comes with standard input and output."""

    granted: bool
    problem: str = ""


class Ended(Tagged, frozen=True):
    """The test did not pass on this rank. Sent at once, since its teardown may hang."""

    status: Status
    summary: str
    traceback: str = ""
    when: float = 0.0
    kind: ErrorKind = ErrorKind.OTHER
    undeclared: list[str] = field(default_factory=list)
    """The capabilities that the case needs and the adapter lacks."""
    refused: bool = False
    """The adapter refused this combination of options."""
    expected: bool = False
    """The test called `pytest.xfail`, or raised what its `xfail(raises=...)` names."""
    for_all: bool = False
    """The machine cannot run the case, whatever the other ranks make of it."""
    peer_lost: bool = False
    """It raised only because another rank is gone."""
    memory_fault: bool = False
    """It touched freed storage."""
    effect: Effect | None = None
    site: str = ""
    lines: list[int] = field(default_factory=list)
    """Where it raised: the line of each frame, from the test inwards."""


class Observed(Tagged, frozen=True):
    """What the case has come to have and to ask for. Only rank 0 tells."""

    circumstances: list[Circumstance]
    capabilities: list[str]


class Done(Tagged, frozen=True):
    warnings: list[tuple[str, str, int]]
    """Text, file and line."""
    snapshots: list[tuple[str, int, str, bool]]
    """File, line and value of each expecttest snapshot under acceptance, and if it changed."""
    measurements: list[tuple[str, str, int]]
    log_is_whole: bool
    """It has issued no collective since `Ended`, when its log was closed."""


class WantsTerminal(Tagged, frozen=True):
    """The rank has reached a breakpoint."""


ToRank = CheckGroup | Run | Settle | Terminal
FromRank = Ready | Observed | Ended | Done | WantsTerminal
