"""The rules of a profile's status."""

from __future__ import annotations

from collections.abc import Sequence
from collections.abc import Set as AbstractSet

from fsdp_conformance.harness.report.model import CaseRecord, Finding, ProfileRecord, Report
from fsdp_conformance.harness.report.scopes import SCOPES, most_basic
from fsdp_conformance.harness.report.selection import Selection
from fsdp_conformance.harness.report.text import abridged, counted
from fsdp_conformance.harness.report.verdict import is_excused
from fsdp_conformance.harness.spec.clauses import Level
from fsdp_conformance.harness.spec.profiles import Profile, ProfileStatus
from fsdp_conformance.harness.spec.status import FAULTY, UNDECIDED, Status

_MOST_NAMED = 4


def is_decisive(case: CaseRecord) -> bool:
    """Whether it keeps its profile from `met`. A recommended one does if its effect is silent."""
    silent = case.effect is None or case.effect.is_silent
    return case.status in FAULTY and (silent or case.level != Level.RECOMMENDED)


def is_graver(case: CaseRecord, other: CaseRecord) -> bool:
    """Of two faulty records of one case, a loud one must not take the place of a silent one."""
    return other.status in FAULTY and is_decisive(case) and not is_decisive(other)


def counted_against(cases: Sequence[CaseRecord]) -> Profile | None:
    """The profile of a finding with these cases."""
    decided = most_basic({case.profile for case in cases if is_decisive(case)})
    return decided or most_basic({case.profile for case in cases})


def assess(report: Report, selection: Selection) -> list[ProfileRecord]:
    """From its cases and findings. `selection` has the cases of a whole run."""
    return [_assess(name, report, selection) for name in Profile]


def _assess(name: Profile, report: Report, selection: Selection) -> ProfileRecord:
    cases = [case for case in report.cases if case.profile == name]
    findings = _holding(report, {case.id for case in cases})
    faults = {case.id for case in cases if is_decisive(case)}
    decisive = _holding(report, faults)
    own = [each.id for each in decisive if not _is_below(each.profile, name)]
    own += sorted(faults.difference(*(each.cases for each in decisive)))
    undeclared = sorted(map(str, SCOPES[name].required - set(report.implementation.capabilities)))
    required = [case for case in cases if case.level != Level.RECOMMENDED]
    refused = sum(case.status == Status.UNSUPPORTED for case in required)
    reasons = [
        (ProfileStatus.NOT_MET, _named(own)),
        (ProfileStatus.NOT_OFFERED, f"lacks {_named(undeclared)}" * bool(undeclared)),
        (ProfileStatus.NOT_MET, f"{counted(refused, 'case')} refused" * bool(refused)),
        (ProfileStatus.BLOCKED, f"by {_named([each.id for each in decisive])}" * bool(decisive)),
        (ProfileStatus.INCOMPLETE, _why_incomplete(name, cases, report, selection)),
    ]
    met = ProfileStatus.MET, _caveats(name, findings, report)
    status, reason = next((each for each in reasons if each[1]), met)
    return ProfileRecord(name, status, reason, [each.id for each in findings], undeclared)


def _caveats(name: Profile, findings: Sequence[Finding], report: Report) -> str:
    """What a user of a profile that is met should know all the same."""
    own = {*SCOPES[name].own, *SCOPES[name].akin}
    near = {
        case.id
        for case in report.cases
        if case.effect and case.effect.is_silent and not own.isdisjoint(case.needs)
    }
    beyond = [each.id for each in report.findings if set(each.cases) <= near]
    parts = [f"apart from {counted(len(findings), 'finding')} in recommended cases"] * bool(
        findings
    )
    return "; ".join(parts + [f"with further capabilities, see {_named(beyond)}"] * bool(beyond))


def _is_below(profile: Profile | None, other: Profile) -> bool:
    return profile in SCOPES and SCOPES[profile].tier < SCOPES[other].tier


def _holding(report: Report, cases: AbstractSet[str]) -> list[Finding]:
    return [each for each in report.findings if not cases.isdisjoint(each.cases)]


def _why_incomplete(
    name: Profile, cases: Sequence[CaseRecord], report: Report, selection: Selection
) -> str:
    wanted = {case for case, profile in selection.profiles.items() if profile == name}
    wanted -= selection.redundant
    if not (wanted and selection.catalogue) or selection.uncollected():
        return "a part of the suite was not collected"
    if absent := wanted.difference(case.id for case in cases):
        return f"{len(absent)} of its {len(wanted)} cases did not run"
    if max(report.environment.world_sizes) < 2:
        return "no world size of 2 or more"
    cases = [case for case in cases if not is_excused(case, report.environment.world_sizes)]
    # Any of these could have been a wrong result, so not even a recommended one is passed over.
    for status in (*sorted(UNDECIDED), Status.UNSUPPORTED):
        if count := sum(case.status == status for case in cases):
            return f"{counted(count, 'case')} {status}"
    return ""


def _named(names: Sequence[str]) -> str:
    return abridged(names, _MOST_NAMED)


def unmet(report: Report, wanted: Sequence[Profile]) -> list[str]:
    """A line for each of `wanted` that is not `met`."""
    found = {each.name: each for each in report.profiles}
    return [
        f"the profile {name} is `{found[name].status}`: {found[name].reason}"
        if name in found
        else f"the report has no profile {name}"
        for name in wanted
        if name not in found or found[name].status != ProfileStatus.MET
    ]
