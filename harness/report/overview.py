"""What a run leads with: the device, the profiles and the findings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fsdp_conformance.harness.report.model import Finding, Report
from fsdp_conformance.harness.report.summary import device_words
from fsdp_conformance.harness.report.text import abridged, counted, printable
from fsdp_conformance.harness.spec.status import Alone

_MOST_KNOWN = 10


def sections(report: Report) -> dict[str, list[Finding]]:
    """The findings under their headings."""
    silent = [each for each in report.findings if each.effect.is_silent]
    others = [each for each in report.findings if not each.effect.is_silent]
    parts = {"Findings that users would not notice": silent, "Other findings": others}
    return {heading: findings for heading, findings in parts.items() if findings}


def standing(finding: Finding) -> list[str]:
    """Whether anybody knew of it, and how far it reaches."""
    origin = {True: ["inherited"], False: ["not in the baseline"], None: []}[finding.inherited]
    age = ["known"] if finding.known else ["new"] * (not finding.inherited)
    return [*age, *origin, finding.profile or "no profile", counted(len(finding.cases), "case")]


def on_fresh_ranks(finding: Finding) -> str:
    if finding.alone == Alone.PASSES:
        cause = (
            f"fails after {finding.depends_on}" if finding.depends_on else "may depend on timing"
        )
        return f"it passes alone, and {cause}"
    return "confirmed on fresh ranks" if finding.alone else "not tried again on fresh ranks"


def profile_lines(report: Report) -> list[str]:
    return [f"  {p.name:<17}{p.status:<13}{p.reason}".rstrip() for p in report.profiles]


def finding_line(finding: Finding) -> str:
    return f"  {finding.effect:<13}{finding.id} ({', '.join(standing(finding))}): {finding.title}"


def lines(report: Report, brief: bool = False) -> list[str]:
    """For the terminal. A run of nothing but a user's own tests has none.

    With `brief`, many known findings that users would notice get a line for each effect."""
    is_specified = any(case.clause for case in report.cases)
    return [*map(printable, _lines(report, brief))] if is_specified else []


def _lines(report: Report, brief: bool) -> Iterator[str]:
    library, device = report.implementation, device_words(report.environment)
    yield f"{library.title} on {device}, specification {report.spec_version}"
    yield from ["", "Profiles", *profile_lines(report)] if report.profiles else ()
    for heading, findings in sections(report).items():
        yield from ("", heading + f", against {report.baseline}" * bool(report.baseline))
        old = [f for f in findings if (f.known or f.inherited) and not f.effect.is_silent]
        folded = old if brief and len(old) > _MOST_KNOWN else []
        for finding in (each for each in findings if each not in folded):
            yield finding_line(finding)
            if not (finding.known or finding.inherited):
                more = (finding.trigger, on_fresh_ranks(finding), finding.command)
                yield from (f"{'':15}{each}" for each in more if each)
        yield from _by_effect(folded)
    yield ""


def _by_effect(findings: Sequence[Finding]) -> Iterator[str]:
    groups = defaultdict(list)
    for each in findings:
        groups[each.effect, "known" if each.known else "inherited"].append(each.id)
    for (effect, age), ids in groups.items():
        yield f"  {effect:<13}{len(ids)} {age}: {abridged(ids, 3)}"
    yield from ["  -v describes each, as the report does"] * bool(findings)
