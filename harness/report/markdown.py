"""Reports as Markdown."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from fsdp_conformance.harness.report import summary
from fsdp_conformance.harness.report.model import CaseRecord, Report
from fsdp_conformance.harness.report.summary import device_words
from fsdp_conformance.harness.report.text import visible
from fsdp_conformance.harness.report.verdict import violations
from fsdp_conformance.harness.spec.clauses import Level, area_order
from fsdp_conformance.harness.spec.status import IDLE, RED, Status

_MOST_FAILURES = 30
_RESULTS = """\
# Results

`fsdp-conformance results` wrote this page from the reports of the runs below. A cell gives the
cases that passed, of those that ran. A dash means that the library supports none of them.
A verdict holds for its device only.
"""


def text(value: str) -> str:
    """One line that shows as it is, whatever a library has put into it."""
    line = visible(" ".join(value.split()))
    return re.sub(r"[\\`*\[\]<>|&~$@#]|\b_|_\b|://", lambda found: _entities(found[0]), line)


def _entities(characters: str) -> str:
    return "".join(f"&#{ord(each)};" for each in characters)


def table(rows: Iterable[Sequence[str]]) -> str:
    """The first row is the heading. Cells are Markdown."""
    heading, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *body))


def results(reports: Sequence[Report]) -> str:
    """A page of areas against implementations."""
    names = [text(report.implementation.name) for report in reports]
    clauses = {case.clause for report in reports for case in report.cases if case.clause}
    areas = sorted(
        {clause.partition(".")[0] for clause in clauses}, key=lambda a: (area_order(a), a)
    )
    scores = [
        [text(area), *(score(c for c in report.cases if c.area == area) for report in reports)]
        for area in areas
    ]
    core = ["core only", *(score(c for c in r.cases if c.level == Level.CORE) for r in reports)]
    total = ["all", *(score(report.cases) for report in reports)]
    heading = ["adapter", "version", "verdict", "device", "torch", "world sizes", "specification"]
    parts = [
        _RESULTS,
        table([heading, *map(_setting, reports)]),
        table([["area", *names], *scores, core, total]),
        "## Clauses not met\n",
    ]
    for name, report in zip(names, reports, strict=True):
        unmet = Counter(str(case.clause) for case in violations(report.cases))
        parts.append(f"- **{name}**: {', '.join(map(text, unmet)) or 'none'}\n")
    return "\n".join(parts)


def job_summary(report: Report) -> str:
    """One run, for the summary page of a GitHub Actions job."""
    library, device = report.implementation, device_words(report.environment)
    title = f"{report.verdict} on {device}: {library.name} {library.version}"
    counts = [[text(cell) for cell in row] for row in summary.counts(report)]
    red = [case for case in report.cases if case.status in RED]
    failures = [
        [text(case.id), case.status, text(case.message.partition("\n")[0][:300])]
        for case in red[:_MOST_FAILURES]
    ]
    parts = [f"## FSDP conformance: {text(title)}\n", table(counts)]
    parts += [table([["case", "status", "cause"], *failures])] if red else []
    parts += [f"{len(red) - len(failures)} more are in the report.\n"] * (len(red) > len(failures))
    parts += ["".join(f"- {text(each[:5000])}\n" for each in summary.remarks(report))]
    return "\n".join(["", *parts])


def _setting(report: Report) -> list[str]:
    library, environment = report.implementation, report.environment
    device = device_words(environment) + ", with cuda_on_sim" * library.cuda_on_sim
    sizes = ", ".join(map(str, environment.world_sizes))
    verdict = "; ".join([report.verdict, *report.incomplete])
    cells = [library.name, library.version, verdict, device, environment.torch, sizes]
    return [*map(text, cells), text(report.spec_version)]


def score(cases: Iterable[CaseRecord]) -> str:
    statuses = [case.status for case in cases]
    ran = [status for status in statuses if status not in IDLE]
    undecided = sum(status in (Status.NOT_RUN, Status.SKIPPED) for status in statuses)
    parts = [f"{ran.count(Status.PASSED)}/{len(ran)}"] * bool(ran)
    return ", ".join(parts + [f"{undecided} not run"] * bool(undecided)) or "-"
