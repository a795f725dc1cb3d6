"""Turn the cases that went wrong into findings: one for each cause, the worst first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

from fsdp_conformance.harness.report.grouping import Group, Grouping, departures
from fsdp_conformance.harness.report.model import CaseRecord, DeviationRecord, Finding, Report
from fsdp_conformance.harness.report.profiles import counted_against
from fsdp_conformance.harness.report.scopes import SCOPES
from fsdp_conformance.harness.report.text import first_cause
from fsdp_conformance.harness.spec.effects import severity, worst
from fsdp_conformance.harness.spec.status import FAULTY, Alone, Status

_LONGEST_TITLE = 300


def findings_of(report: Report, inherited: Iterable[Finding] = ()) -> list[Finding]:
    """`inherited` are those that the cases' field of that name refers to.

    An older report does not say how its cases went wrong, and has none.
    """
    faulty = [case for case in report.cases if case.status in FAULTY]
    if not all(case.effect for case in faulty):
        return []
    originals = {each.id: each for each in inherited}
    known: defaultdict[str, Group] = defaultdict(list)
    shared: defaultdict[str, Group] = defaultdict(list)
    others = []
    for case in faulty:
        if case.deviation:
            known[case.deviation].append(case)
        elif case.inherited in originals:
            shared[case.inherited].append(case)
        else:
            others.append(case)
    for name in shared.keys() & known.keys():  # The baseline is also the library below.
        known[name] += shared.pop(name)
    grouping = Grouping([case for case in report.cases if case.status == Status.PASSED])
    expected = [case for case in others if case.status == Status.KNOWN_DEVIATION]  # By `xfail`.
    groups = [
        *grouping.groups(expected),
        *grouping.groups([c for c in others if c not in expected]),
    ]
    names = (name for number in count(1) if (name := f"new-{number}") not in known)
    new = sorted((_observed(each, report, grouping) for each in groups), key=_order)
    found = [replace(each, id=name) for each, name in zip(new, names, strict=False)]
    for name, cases in known.items():
        entries = [entry for entry in report.deviations if entry.id == name]
        found.append(_as_recorded(_observed(cases, report, grouping), name, entries, cases))
    found += [
        _as_inherited(_observed(cases, report, grouping), originals[name])
        for name, cases in shared.items()
    ]
    return sorted(found, key=_order)


def _order(finding: Finding) -> tuple[int, int, int]:
    place = [*SCOPES, finding.profile].index(finding.profile)
    return severity(finding.effect), place, -len(finding.cases)


def _observed(group: Group, report: Report, grouping: Grouping) -> Finding:
    cases = sorted(group, key=lambda c: (len(departures(c)), c.world_size, c.alone is None))
    smallest, seen = cases[0], {case.alone for case in cases}
    return Finding(
        id="",
        title=_shortened(first_cause(smallest.message).removeprefix("AssertionError: ")),
        effect=worst(case.effect for case in cases if case.effect),
        cases=[case.id for case in cases],
        profile=counted_against(cases),
        known=smallest.status == Status.KNOWN_DEVIATION,
        inherited=all(case.inherited for case in cases) if report.baseline else None,
        trigger=grouping.describe(cases),
        command=smallest.command,
        alone=next((each for each in Alone if each in seen), None),
        depends_on=smallest.depends_on,
    )


def _shortened(title: str) -> str:
    """Its end may name the cause."""
    half = _LONGEST_TITLE // 2
    return title if len(title) <= _LONGEST_TITLE else f"{title[:half]} … {title[-half:]}"


def _as_recorded(
    seen: Finding, name: str, entries: Sequence[DeviationRecord], cases: Sequence[CaseRecord]
) -> Finding:
    if not entries:
        return replace(seen, id=name)
    first = entries[0]
    smallest = next(case for case in cases if case.id == seen.cases[0])
    reason = next(
        (e.reason for e in entries if smallest.message.startswith(e.reason)), first.reason
    )
    return replace(
        seen,
        id=name,
        title=first.title or _shortened(first.reason),
        trigger=first.trigger or seen.trigger,
        reason=reason if first.title else "",
        workaround=first.workaround,
        link=next((entry.link for entry in entries if entry.link), ""),
        docs=first.docs,
        fixed_in=first.fixed_in,
        underlying=first.underlying,
    )


def _as_inherited(seen: Finding, original: Finding) -> Finding:
    described = ("id", "title", "trigger", "reason", "workaround", "link", "docs")
    return replace(seen, **{field: getattr(original, field) for field in described})
