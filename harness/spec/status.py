"""How a case and a run can end."""

from __future__ import annotations

from enum import StrEnum


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    """A rank raised, or the ranks issued different collectives."""
    CRASHED = "crashed"
    """A rank's process ended."""
    HUNG = "hung"
    """A rank waited for something that could never come, or the deadline passed."""
    ERROR = "error"
    """The harness or the test is at fault."""
    SKIPPED = "skipped"
    UNSUPPORTED = "unsupported"
    """The library lacks what the case needs."""
    NOT_RUN = "not-run"
    """The hardware lacks what the case needs."""
    KNOWN_DEVIATION = "known-deviation"
    """It went wrong as expected. That keeps CI green, and never counts as a pass."""
    UNEXPECTED_PASS = "unexpected-pass"
    """It passed although a known deviation covers it, which fails the run."""


class Verdict(StrEnum):
    CONFORMANT = "conformant"
    NOT_CONFORMANT = "not-conformant"
    INCOMPLETE = "incomplete"


class GapKind(StrEnum):
    """Why a run does not cover the specification."""

    ACCIDENT = "accident"
    """Something befell the run, such as an interruption or a lost node."""
    FILTERED = "filtered"
    NO_CLAUSE = "no-clause"
    ONE_RANK = "one-rank"
    UNDECIDED = "undecided"
    """Required cases are `not-run`, `skipped` or `error`."""
    REFUSED = "refused"
    """The adapter declares a capability, and refuses every case of it."""


class Alone(StrEnum):
    """What a case that went wrong does on fresh ranks."""

    FAILS = "fails"
    PASSES = "passes"


FAULTS = frozenset({Status.FAILED, Status.CRASHED, Status.HUNG})
"""The library went wrong."""
FAULTY = FAULTS | {Status.KNOWN_DEVIATION}
"""The same, whether or not it was expected to."""
RED = FAULTS | {Status.ERROR, Status.UNEXPECTED_PASS}
"""pytest counts these as failures."""
UNDECIDED = frozenset({Status.NOT_RUN, Status.SKIPPED, Status.ERROR})
"""The case says nothing about the library."""
IDLE = frozenset({Status.SKIPPED, Status.UNSUPPORTED, Status.NOT_RUN})
"""The case did not run; pytest counts these as skips."""
