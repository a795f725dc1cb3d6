"""What the terminal shows at the end of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import contextmanager

import pytest

from fsdp_conformance.harness.plugin.basics import start_here
from fsdp_conformance.harness.report import overview, summary
from fsdp_conformance.harness.report.model import Report
from fsdp_conformance.harness.report.text import counted, inert
from fsdp_conformance.harness.spec.status import Verdict

_COLOURS = {Verdict.CONFORMANT: "green", Verdict.NOT_CONFORMANT: "red"}


@contextmanager
def warnings_folded(
    terminal: pytest.TerminalReporter, node_ids: AbstractSet[str]
) -> Iterator[list[str]]:
    """Keep those of these tests out of what pytest prints meanwhile. Gives the line for them."""
    given = terminal.stats.get("warnings", [])
    places = Counter(each.fslocation for each in given if each.nodeid in node_ids)
    if not places or terminal.config.get_verbosity() > 0:
        yield []
        return
    terminal.stats["warnings"] = [each for each in given if each.nodeid not in node_ids]
    try:
        count = counted(places.total(), "warning")
        yield [f"the ranks gave {count} from {counted(len(places), 'place')}; -v shows them"]
    finally:
        terminal.stats["warnings"] = given


def summarise(
    terminal: pytest.TerminalReporter, report: Report, notes: Sequence[str], problems: Sequence[str]
) -> None:
    brief = terminal.config.get_verbosity() <= 0
    terminal.section("FSDP conformance")
    remarks = summary.wrapped(summary.remarks(report, brief))
    for line in (*overview.lines(report, brief), *summary.table(report), *remarks, *notes):
        terminal.line(inert(line))
    for line in (*problems, *start_here(report)):
        terminal.line(inert(line), red=True)


def give_verdict(terminal: pytest.TerminalReporter, report: Report) -> None:
    colour = _COLOURS.get(report.verdict, "yellow")
    terminal.line(summary.verdict_line(report), bold=True, **{colour: True})
