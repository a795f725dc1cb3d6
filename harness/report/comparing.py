"""Reports side by side. The first is the baseline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from fsdp_conformance.harness.report.markdown import score
from fsdp_conformance.harness.report.model import Report
from fsdp_conformance.harness.report.text import printable
from fsdp_conformance.harness.spec.clauses import area_order
from fsdp_conformance.harness.spec.status import FAULTS, Status

_ABSENT = "absent"
_GRAVITY: dict[str, int] = {Status.KNOWN_DEVIATION: 1, Status.ERROR: 2, **dict.fromkeys(FAULTS, 3)}


def _statuses(report: Report) -> dict[str, str]:
    return {case.id: case.status for case in report.cases}


def regressions(baseline: Report, later: Report) -> list[str]:
    """The cases that passed and no longer do, even by not running, and those that go more wrong."""
    before, after = _statuses(baseline), _statuses(later)
    good = (Status.PASSED, Status.UNEXPECTED_PASS)
    found = []
    for name in before | after:
        old, new = before.get(name, _ABSENT), after.get(name, _ABSENT)
        if (old in good and new not in good) or _GRAVITY.get(new, 0) > _GRAVITY.get(old, 0):
            found.append(printable(f"{name}: {old} → {new}"))
    return found


def side_by_side(named: Mapping[str, Report]) -> list[str]:
    reports = list(named.values())
    cases = [case for report in reports for case in report.cases]
    areas = sorted({case.area for case in cases}, key=lambda area: (area_order(area), area))
    rows: list[Sequence[str]] = [
        ["", *named],
        ["library", *(f"{r.implementation.name} {r.implementation.version}" for r in reports)],
        ["device", *(f"{r.environment.device} over {r.environment.backend}" for r in reports)],
        ["torch", *(r.environment.torch for r in reports)],
        ["verdict", *(r.verdict for r in reports)],
        [],
        ["passed, of those run"],
        *([a, *(score(c for c in r.cases if c.area == a) for r in reports)] for a in areas),
    ]
    statuses, differing = [_statuses(report) for report in reports], []
    clauses: dict[str, dict[str, None]] = {}
    for case in cases:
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
