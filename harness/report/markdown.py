"""Reports as Markdown."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from fsdp_conformance.harness.report import overview, summary
from fsdp_conformance.harness.report.model import CaseRecord, Finding, Report
from fsdp_conformance.harness.report.summary import device_words
from fsdp_conformance.harness.report.text import CODE, counted, visible
from fsdp_conformance.harness.spec.clauses import Level, area_order
from fsdp_conformance.harness.spec.profiles import Profile
from fsdp_conformance.harness.spec.status import FAULTY, IDLE, RED, Status

_MOST_FAILURES = 30
_RESULTS = """\
# Results

`fsdp-conformance results` wrote this page from the reports of the runs below. A result holds for
its device only.
"""
_AREAS = """\
## Cases by area

A cell gives the cases that passed, of those that ran. A dash means that the library supports
none of them.
"""
_FINDINGS = """\
# Findings

`fsdp-conformance findings` wrote this page from reports. It lists what goes wrong in each library,
by cause and worst first, with what sets it off and how to avoid it. The effects `wrong-result` and
`lost-state` come without any error. A finding holds for its device only.
"""
_ADDRESS = re.compile(r"https?://[\w./#?=%:+~-]+", re.ASCII)

_COUNTED: dict[str, Callable[[Finding], bool]] = {
    "findings that users would not notice": lambda finding: finding.effect.is_silent,
    "other findings": lambda finding: not finding.effect.is_silent,
}


def text(value: str) -> str:
    """One line that shows as it is, whatever a library has put into it."""
    line = visible(" ".join(value.split()))
    return re.sub(r"[\\`*\[\]<>|&~$@#]|\b_|_\b|://", lambda found: _entities(found[0]), line)


def prose(value: str) -> str:
    """The same, but what is in backticks stays code."""
    parts = CODE.split(value)
    shown = (f"`{each}`" if n % 2 else text(f".{each}.")[1:-1] for n, each in enumerate(parts))
    return "".join(shown)  # The dots keep the spaces at each part's ends.


def _entities(characters: str) -> str:
    return "".join(f"&#{ord(each)};" for each in characters)


def table(rows: Iterable[Sequence[str]]) -> str:
    """The first row is the heading. Cells are Markdown."""
    heading, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *body))


def results(reports: Sequence[Report]) -> str:
    """A page of areas against implementations."""
    names = [text(report.implementation.label) for report in reports]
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
    statuses = [{each.name: str(each.status) for each in report.profiles} for report in reports]
    profiles = [[p, *(each.get(p, "-") for each in statuses)] for p in Profile]
    counts = [
        [title, *(str(sum(map(counts, r.findings))) if r.profiles else "-" for r in reports)]
        for title, counts in _COUNTED.items()
    ]
    parts = [_RESULTS, *[table([["profile", *names], *profiles, *counts])] * any(statuses)]
    parts += [table([heading, *map(_setting, reports)])]
    return "\n".join([*parts, _AREAS, table([["area", *names], *scores, core, total])])


def findings(reports: Sequence[Report]) -> str:
    """A page for those who train with these libraries."""
    parts = [_FINDINGS]
    for report in reports:
        library, device = report.implementation, device_words(report.environment)
        sizes = ", ".join(map(str, report.environment.world_sizes))
        setting = f"On {device}, with torch {report.environment.torch} and world size {sizes}."
        parts += [f"## {text(library.title)}\n", f"{text(setting)}\n"]
        parts += [f"Incomplete: {text(each)}.\n" for each in report.incomplete]
        below = Counter(each.underlying for each in report.findings if each.underlying)
        parts += [
            f"It shows {counted(count, 'finding')} of {text(name)}, not repeated here.\n"
            for name, count in below.items()
        ]
        faulty = any(case.status in FAULTY for case in report.cases) and not report.findings
        none = "This report is from before findings.\n" if faulty else "None.\n"
        own = [each for each in report.findings if not each.underlying]
        parts += map(_finding, own) if own else [none]
    return "\n".join(parts)


def _finding(finding: Finding) -> str:
    about = [finding.effect, finding.profile or "no profile", finding.id]
    facts = {
        "Trigger": prose(finding.trigger),
        "Cause": prose(finding.reason),
        "Workaround": prose(finding.workaround),
        "Fixed in": text(finding.fixed_in),
        "Documented at": _link(finding.docs),
        "Reported at": _link(finding.link),
        "Smallest case": prose(f"`{finding.cases[0]}`") if finding.cases else "",
    }
    listed = "".join(f"- {name}: {value}\n" for name, value in facts.items() if value)
    return f"**{prose(finding.title)}** ({text(', '.join(about))})\n\n{listed}"


def _link(address: str) -> str:
    return f"<{address}>" if _ADDRESS.fullmatch(address) else text(address)


def job_summary(report: Report) -> str:
    """One run, for the summary page of a GitHub Actions job."""
    library, device = report.implementation, device_words(report.environment)
    title = f"{report.verdict} on {device}: {library.title}"
    counts = [[text(cell) for cell in row] for row in summary.counts(report)]
    explained = {name for finding in report.findings for name in finding.cases}
    red = [case for case in report.cases if case.status in RED and case.id not in explained]
    failures = [
        [text(case.id), case.status, text(case.message.partition("\n")[0][:300])]
        for case in red[:_MOST_FAILURES]
    ]
    profiles = [[p.name, p.status, text(p.reason)] for p in report.profiles]
    parts = [f"## FSDP conformance: {text(title)}\n"]
    parts += [table([["profile", "status", "why"], *profiles])] if profiles else []
    for heading, listed in overview.sections(report).items():
        rows = [_finding_row(each) for each in listed]
        parts += [f"### {heading}\n", table([["effect", "finding", "what", "trigger"], *rows])]
    parts += ["### Cases\n", table(counts)]
    parts += [table([["case", "status", "cause"], *failures])] if red else []
    parts += [f"{len(red) - len(failures)} more are in the report.\n"] * (len(red) > len(failures))
    parts += ["".join(f"- {text(each[:5000])}\n" for each in summary.remarks(report))]
    return "\n".join(["", *parts])


def _finding_row(finding: Finding) -> list[str]:
    name = f"{finding.id} ({', '.join(overview.standing(finding))})"
    alone = f"; {overview.on_fresh_ranks(finding)}" * (not finding.known)
    return [*map(text, [finding.effect, name, finding.title, finding.trigger + alone])]


def _setting(report: Report) -> list[str]:
    library, environment = report.implementation, report.environment
    device = device_words(environment) + ", with cuda_on_sim" * library.cuda_on_sim
    sizes = ", ".join(map(str, environment.world_sizes))
    verdict = "; ".join([report.verdict, *report.incomplete])
    cells = [library.label, library.version, verdict, device, environment.torch, sizes]
    return [*map(text, cells), text(report.spec_version)]


def score(cases: Iterable[CaseRecord]) -> str:
    statuses = [case.status for case in cases]
    ran = [status for status in statuses if status not in IDLE]
    undecided = sum(status in (Status.NOT_RUN, Status.SKIPPED) for status in statuses)
    parts = [f"{ran.count(Status.PASSED)}/{len(ran)}"] * bool(ran)
    return ", ".join(parts + [f"{undecided} not run"] * bool(undecided)) or "-"
