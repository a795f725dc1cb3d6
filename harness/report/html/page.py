"""Fill the page's template. Jinja escapes every value, so what a library says stays text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from fsdp_conformance.harness.adapter.capabilities import CapabilityKind, select
from fsdp_conformance.harness.report import overview
from fsdp_conformance.harness.report.html import charts
from fsdp_conformance.harness.report.model import CaseRecord, Report
from fsdp_conformance.harness.report.scopes import SCOPES
from fsdp_conformance.harness.report.summary import (
    device_notes,
    device_words,
    missing_features,
    run_lines,
)
from fsdp_conformance.harness.report.text import CODE, visible
from fsdp_conformance.harness.report.verdict import violations
from fsdp_conformance.harness.spec.clauses import AREAS, area_order, catalogue
from fsdp_conformance.harness.spec.status import RED, Status

_SECTION = re.compile(r"^--- (ranks? \d[\d, ]*(?:, stack)?) ---$", re.MULTILINE)


@dataclass(frozen=True)
class Group:
    """The cases of one clause, or one test that is no clause."""

    name: str
    text: str
    cases: list[CaseRecord]


def _by_area(cases: Sequence[CaseRecord]) -> dict[str, list[Group]]:
    texts = {each.id: each.text for each in catalogue()}
    order = {name: index for index, name in enumerate(texts)}

    def name(case: CaseRecord) -> str:
        return case.clause or case.id.partition("[")[0]

    areas: dict[str, list[Group]] = {}
    ordered = sorted(cases, key=lambda c: (area_order(c.area), order.get(name(c), 0), name(c)))
    for clause, members in groupby(ordered, name):
        group = Group(clause, texts.get(clause, ""), list(members))
        areas.setdefault(group.cases[0].area, []).append(group)
    return areas


def _tally(cases: Sequence[CaseRecord]) -> dict[str, int]:
    counts = Counter(case.status for case in cases)
    return {status.value: counts[status] for status in Status if counts[status]}


def _by_rank(message: str) -> Iterator[tuple[str, str]]:
    """The cause under an empty title, and then each rank's part under its own."""
    cause, *rest = _SECTION.split(message)
    yield "", cause.strip()
    yield from zip(rest[::2], (each.strip("\n") for each in rest[1::2]), strict=True)


def render(report: Report) -> str:
    import jinja2  # Only here, so that a run without a page does not pay for it.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"tally": _tally, "by_rank": _by_rank, "in_bytes": charts.in_bytes}
    environment.filters["pieces"] = CODE.split
    environment.filters["clause_of"] = lambda case: case.partition("[")[0]
    page = environment.get_template("page.html").render(
        report=report,
        overview=overview,
        scopes=SCOPES,
        runs=run_lines(report),
        device=device_words(report.environment),
        device_notes=device_notes(report.environment),
        unmet=list(dict.fromkeys(case.clause for case in violations(report.cases))),
        areas=_by_area(report.cases),
        area_texts=AREAS,
        red=RED,
        features=select(CapabilityKind.FEATURE, report.implementation.capabilities),
        missing_features=missing_features(report.implementation),
        avoided=list(dict.fromkeys(each for case in report.cases for each in case.avoided)),
        memory=charts.memory(report.cases),
        traffic=charts.traffic(report.cases),
    )
    return visible(page)
