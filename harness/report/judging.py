"""Derive from a report's cases all that it says of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fsdp_conformance.harness.report.findings import findings_of
from fsdp_conformance.harness.report.model import Finding, Gap, Report
from fsdp_conformance.harness.report.profiles import assess
from fsdp_conformance.harness.report.selection import Selection
from fsdp_conformance.harness.report.verdict import gaps, judge, refused_outright
from fsdp_conformance.harness.spec.versions import counts_refusals, has_profiles


def gaps_of(report: Report, selection: Selection, interrupted: bool = False) -> list[Gap]:
    """By the rules of the report's own specification."""
    found = gaps(report.cases, selection, report.environment.world_sizes, interrupted)
    if counts_refusals(report.spec_version):
        found += refused_outright(report.cases, report.implementation.capabilities)
    return found


def judged(
    report: Report, selection: Selection, missing: Sequence[Gap], inherited: Iterable[Finding] = ()
) -> Report:
    report = replace(
        report,
        verdict=judge(report.cases, missing),
        incomplete=[gap.text for gap in missing],
        gaps=list(missing),
        findings=findings_of(report, inherited),
    )
    profiles = assess(report, selection) if has_profiles(report.spec_version) else []
    return replace(report, profiles=profiles)
