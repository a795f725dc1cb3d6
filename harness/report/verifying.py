"""Check a report against the installed specification, trusting only its cases' outcomes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from fsdp_conformance.harness.report.model import CaseRecord, Gap, Report
from fsdp_conformance.harness.report.selection import Required, RequiredIn
from fsdp_conformance.harness.report.verdict import gaps, judge
from fsdp_conformance.harness.spec.clauses import SPEC_VERSION, Clause, Level
from fsdp_conformance.harness.spec.status import Status

_SHOWN = 5


def objections(report: Report, required_in: RequiredIn) -> Iterator[str]:
    """Each reason to reject the report."""
    if report.spec_version != SPEC_VERSION:
        yield (
            f"it follows specification {report.spec_version}, and this release has "
            f"{SPEC_VERSION}; verify it with release {report.suite_version}"
        )
        return
    required = required_in(report.environment)
    present = {case.id for case in report.cases}
    yield from _named("missing", (name for name in required.clauses if name not in present))
    yield from false_cases(report, required)
    yield from false_verdict(report, all_gaps(report, required))


def false_verdict(report: Report, missing: Sequence[Gap]) -> Iterator[str]:
    if (verdict := judge(report.cases, missing)) != report.verdict:
        yield f"it says `{report.verdict}`, and its cases give `{verdict}`"


def false_cases(report: Report, required: Required) -> Iterator[str]:
    """The objections that hold for a part of a run too."""
    counts = Counter(case.id for case in report.cases)
    known = [
        (case, required.clauses[case.id]) for case in report.cases if case.id in required.clauses
    ]
    declared = set(report.implementation.capabilities)
    yield from _named("listed twice", (name for name, count in counts.items() if count > 1))
    yield from _named(
        "under another clause or level than the specification's",
        (
            case.id
            for case, clause in known
            if (case.clause, case.level) != (clause.id, clause.level)
        ),
    )
    yield from _named(
        "`unsupported` without cause",
        (case.id for case, clause in known if _dodges(case, clause, declared)),
    )


def all_gaps(report: Report, required: Required) -> list[Gap]:
    """Those that its cases show, and those that only the run knew of, such as an interruption."""
    selection = required.having([case.id for case in report.cases])
    shown = gaps(report.cases, selection, report.environment.world_sizes, False)
    return list(dict.fromkeys([*report.gaps, *shown]))


def _dodges(case: CaseRecord, clause: Clause, declared: set[str]) -> bool:
    if case.status != Status.UNSUPPORTED:
        return False
    if clause.level == Level.CORE:
        return True
    return not (case.refused or (case.undeclared and declared.isdisjoint(case.undeclared)))


def _named(what: str, cases: Iterable[str]) -> Iterator[str]:
    if ids := list(cases):
        counted = "1 case is" if len(ids) == 1 else f"{len(ids)} cases are"
        yield f"{counted} {what}: {', '.join(ids[:_SHOWN])}{', …' * (len(ids) > _SHOWN)}"
