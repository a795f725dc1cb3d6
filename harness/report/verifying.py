"""Check a report against the installed specification, trusting only its cases' outcomes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fsdp_conformance.harness.report.judging import gaps_of
from fsdp_conformance.harness.report.model import CaseRecord, Gap, Report
from fsdp_conformance.harness.report.profiles import assess, counted_against
from fsdp_conformance.harness.report.selection import Required, RequiredIn, Selection
from fsdp_conformance.harness.report.verdict import judge
from fsdp_conformance.harness.spec.clauses import Clause, Level
from fsdp_conformance.harness.spec.profiles import ProfileStatus
from fsdp_conformance.harness.spec.status import FAULTY, Status
from fsdp_conformance.harness.spec.versions import VERSIONS, has_profiles

_SHOWN = 5
_MODEST = {ProfileStatus.MET: [ProfileStatus.INCOMPLETE]}


def objections(report: Report, required_in: RequiredIn) -> Iterator[str]:
    """Each reason to reject the report."""
    if report.spec_version not in VERSIONS:
        yield (
            f"it follows specification {report.spec_version}, and this release has "
            f"{', '.join(VERSIONS)}; verify it with release {report.suite_version}"
        )
        return
    required = required_in(report)
    present = {case.id for case in report.cases}
    yield from _named("missing", required.missing_from(present))
    yield from false_cases(report, required)
    yield from false_verdict(report, all_gaps(report, required))
    yield from false_profiles(report, required.selection)


def false_profiles(report: Report, whole: Selection) -> Iterator[str]:
    if not has_profiles(report.spec_version):
        yield from [f"specification {report.spec_version} has no profiles"] * bool(report.profiles)
        return
    faulty = {case.id: case for case in report.cases if case.status in FAULTY}
    listed = Counter(name for finding in report.findings for name in finding.cases)
    wrong = [name for name in {**faulty, **listed} if listed[name] != (name in faulty)]
    wrong += [name for name, case in faulty.items() if not case.effect]
    yield from _named("not in the findings as its status says", wrong)
    if wrong:
        return
    findings = [
        replace(each, profile=counted_against([faulty[name] for name in each.cases]))
        for each in report.findings
    ]
    claimed = {each.name: each.status for each in report.profiles}
    for each in assess(replace(report, findings=findings), whole):
        # A run cannot know that files which it has not collected hold none of a profile's cases.
        if claimed.get(each.name) not in (each.status, *_MODEST.get(each.status, ())):
            said = claimed.get(each.name, "nothing")
            yield f"it says `{said}` of the profile {each.name}, and its cases give `{each.status}`"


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
    profiles = required.selection.profiles
    yield from _named(
        "under another profile than the specification's",
        (case.id for case, _ in known if case.profile != profiles.get(case.id)),
    )
    yield from _named(
        "`unsupported` without cause",
        (case.id for case, clause in known if _dodges(case, clause, declared)),
    )


def all_gaps(report: Report, required: Required) -> list[Gap]:
    """Those that its cases show, and those that only the run knew of, such as an interruption."""
    selection = required.having([case.id for case in report.cases])
    return list(dict.fromkeys([*report.gaps, *gaps_of(report, selection)]))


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
