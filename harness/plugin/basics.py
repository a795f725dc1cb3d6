"""When plain training fails, nearly every case does. Show that failure, and not its followers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from fsdp_conformance.harness.plugin.records import record_in
from fsdp_conformance.harness.spec.status import FAULTS

BASICS = ("wrap.listed_units", "train.gradient_mean", "train.steps")
"""The clauses that the others stand on. They run first, in this order."""
_MANY = 10


def rank_among_basics(clause: str | None) -> int:
    return BASICS.index(clause) if clause in BASICS else len(BASICS)


@contextmanager
def first_failure_only(terminal: pytest.TerminalReporter) -> Iterator[list[str]]:
    """Keep the followers out of what pytest prints meanwhile. Gives the lines that say so."""
    failed = terminal.stats.get("failed", [])
    cases = ((report, record_in(report)) for report in failed)
    faults = [
        (report, case) for report, case in cases if case and case.clause and case.status in FAULTS
    ]
    shown, first = min(
        faults, key=lambda each: rank_among_basics(each[1].clause), default=(None, None)
    )
    if not first or first.clause not in BASICS or len(faults) < 2:
        yield []
        return
    cause = first.message.partition("\n")[0]
    lines = [
        f"start here: {first.id} fails, and other clauses build on it",
        f"  {cause}",
        f"  {len(faults) - 1} more cases fail, and may only follow from this one.",
    ]
    if len(faults) >= _MANY and terminal.config.get_verbosity() < 1:
        hidden = {id(report) for report, _ in faults if report is not shown}
        terminal.stats["failed"] = [each for each in failed if id(each) not in hidden]
        lines[-1] += " -v shows them."
    try:
        yield [*lines, "  `fsdp-conformance doctor --fsdp-impl=…` checks the adapter step by step."]
    finally:
        terminal.stats["failed"] = failed
