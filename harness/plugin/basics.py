"""Show one failure for each finding. When plain training fails, say that the rest may follow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from fsdp_conformance.harness.plugin.records import record_in
from fsdp_conformance.harness.report.model import CaseRecord, Report
from fsdp_conformance.harness.report.text import counted
from fsdp_conformance.harness.spec.status import FAULTS

BASICS = ("wrap.listed_units", "train.gradient_mean", "train.steps")
"""The clauses that the others stand on. They run first, in this order."""


def rank_among_basics(clause: str | None) -> int:
    return BASICS.index(clause) if clause in BASICS else len(BASICS)


def _faults(report: Report) -> list[CaseRecord]:
    return [case for case in report.cases if case.clause and case.status in FAULTS]


def _first_basic_failure(report: Report) -> CaseRecord | None:
    basic = [case for case in _faults(report) if case.clause in BASICS]
    return min(basic, key=lambda case: rank_among_basics(case.clause), default=None)


def start_here(report: Report) -> list[str]:
    faults, first = _faults(report), _first_basic_failure(report)
    if not first or len(faults) < 2:
        return []
    cause = first.message.partition("\n")[0]
    return [
        f"start here: {first.id} fails, and other clauses build on it",
        f"  {cause}",
        f"  {len(faults) - 1} more cases fail, and may only follow from this one.",
        "  `fsdp-conformance doctor --fsdp-impl=…` checks the adapter step by step.",
    ]


@contextmanager
def one_failure_for_each_finding(
    terminal: pytest.TerminalReporter, report: Report | None
) -> Iterator[list[str]]:
    """Keep the others out of what pytest prints meanwhile. Gives the line that says so."""
    if not report or terminal.config.get_verbosity() > 0:
        yield []
        return
    failed = terminal.stats.get("failed", [])
    first, hidden = _first_basic_failure(report), {case.id for case in _faults(report)}
    for finding in report.findings:
        hidden.discard(first.id if first and first.id in finding.cases else finding.cases[0])
    hidden &= {name for finding in report.findings for name in finding.cases}
    shown = [each for each in failed if not ((case := record_in(each)) and case.id in hidden)]
    if not (left_out := len(failed) - len(shown)):
        yield []
        return
    terminal.stats["failed"] = shown
    try:
        yield [f"one failure is shown for each finding; -v shows {counted(left_out, 'other')}"]
    finally:
        terminal.stats["failed"] = failed
