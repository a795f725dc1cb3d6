"""Reports side by side. The first is the baseline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from fsdp_conformance.harness.report import baselines, overview
from fsdp_conformance.harness.report.findings import findings_of
from fsdp_conformance.harness.report.markdown import score
from fsdp_conformance.harness.report.model import Report
from fsdp_conformance.harness.report.selection import redundant_in
from fsdp_conformance.harness.report.text import printable
from fsdp_conformance.harness.spec.clauses import area_order, catalogue
from fsdp_conformance.harness.spec.profiles import Profile
from fsdp_conformance.harness.spec.status import FAULTS, RED, Status
from fsdp_conformance.harness.spec.versions import VERSIONS

_ABSENT = "absent"
_GOOD = (Status.PASSED, Status.UNEXPECTED_PASS)
_GRAVITY: dict[str, int] = {Status.KNOWN_DEVIATION: 1, Status.ERROR: 2, **dict.fromkeys(FAULTS, 3)}


def _statuses(report: Report) -> dict[str, str]:
    return {case.id: case.status for case in report.cases}


def _spared(*reports: Report) -> set[str]:
    """The redundant cases that one of them lacks, unless one fails in another."""
    lacking = (redundant_in(each).difference(_statuses(each)) for each in reports)
    failing = (case.id for each in reports for case in each.cases if case.status in RED)
    return set().union(*lacking).difference(failing)


def _in_both_versions(*reports: Report) -> list[str]:
    """The ids of their cases, without those that only one of their specifications has."""
    versions = {report.spec_version for report in reports}.intersection(VERSIONS)
    clauses = [
        {each.id for each in catalogue(version)} for version in versions if len(versions) > 1
    ]
    apart = set.union(*clauses) - set.intersection(*clauses) if clauses else set()
    cases = (case for report in reports for case in report.cases)
    return list(dict.fromkeys(case.id for case in cases if case.clause not in apart))


def regressions(baseline: Report, later: Report) -> list[str]:
    """The cases that passed and no longer do, even by not running, and those that go more wrong."""
    before, after = _statuses(baseline), _statuses(later)
    spared = _spared(baseline, later)
    found = []
    for name in (each for each in _in_both_versions(baseline, later) if each not in spared):
        old, new = before.get(name, _ABSENT), after.get(name, _ABSENT)
        if (old in _GOOD and new not in _GOOD) or _GRAVITY.get(new, 0) > _GRAVITY.get(old, 0):
            found.append(printable(f"{name}: {old} → {new}"))
    return found


def inheritance(baseline: Report, later: Report, name: str) -> list[str]:
    """Which findings `later` has of its own, which it shares, and which it has mended."""
    findings = findings_of(*baselines.inherit(later, baseline))
    now, spared = _statuses(later), redundant_in(later)
    mended = [
        each
        for each in baseline.findings
        if (shown := [name for name in each.cases if name in now or name not in spared])
        and all(now.get(name) in _GOOD for name in shown)
    ]
    parts = {
        f"findings that are new in {name}": [each for each in findings if not each.inherited],
        f"findings that {name} inherits": [each for each in findings if each.inherited],
        f"findings that {name} does not have": mended,
    }
    return [
        line
        for heading, listed in parts.items()
        if listed
        for line in ("", f"{heading}: {len(listed)}", *map(overview.finding_line, listed))
    ]


def _profiles(reports: Sequence[Report]) -> list[Sequence[str]]:
    statuses = [{each.name: str(each.status) for each in report.profiles} for report in reports]
    rows = [[name, *(each.get(name, "-") for each in statuses)] for name in Profile]
    return [["profiles"], *rows, []] if any(statuses) else []


def side_by_side(named: Mapping[str, Report]) -> list[str]:
    reports = list(named.values())
    cases = [case for report in reports for case in report.cases]
    areas = sorted({case.area for case in cases}, key=lambda area: (area_order(area), area))
    rows: list[Sequence[str]] = [
        ["", *named],
        ["library", *(r.implementation.title for r in reports)],
        ["device", *(f"{r.environment.device} over {r.environment.backend}" for r in reports)],
        ["torch", *(r.environment.torch for r in reports)],
        ["specification", *(r.spec_version for r in reports)],
        ["verdict", *(r.verdict for r in reports)],
        [],
        *_profiles(reports),
        ["passed, of those run"],
        *([a, *(score(c for c in r.cases if c.area == a) for r in reports)] for a in areas),
    ]
    statuses, differing = [_statuses(report) for report in reports], []
    clauses: dict[str, dict[str, None]] = {}
    spared = _spared(*reports)
    for case in (each for each in cases if each.id not in spared):
        clauses.setdefault(case.clause or case.id, {})[case.id] = None
    for clause in sorted(clauses, key=area_order):
        columns = [[each.get(name, _ABSENT) for name in clauses[clause]] for each in statuses]
        if any(column != columns[0] for column in columns):
            differing.append([clause, *map(_tally, columns)])
    rows += [[], ["clauses that differ" if differing else "no case differs"], *differing]
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(row[i]) for row in rows if len(row) > i) for i in range(len(reports) + 1)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _tally(statuses: Sequence[str]) -> str:
    counts = Counter(statuses)
    return statuses[0] if len(counts) == 1 else ", ".join(f"{n} {s}" for s, n in counts.items())
