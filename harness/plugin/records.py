"""What is kept of a case, and how that travels with pytest's report, even from an xdist worker."""

from __future__ import annotations

from dataclasses import dataclass, field

import msgspec
import pytest

from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.plugin.case import Case
from fsdp_conformance.harness.plugin.snapshots import Snapshot
from fsdp_conformance.harness.report.model import CaseRecord, Measurement


@dataclass(frozen=True)
class RunNotes:
    """What a case adds to the summary of the run."""

    snapshots: list[Snapshot] = field(default_factory=list)
    starts: int = 0
    """How often ranks were started for it."""
    replaced: str = ""
    fatal: str = ""
    """Why the run must stop."""
    bad_input: bool = False
    """The reason lies in a file of the user's."""


def of_case(case: Case, outcome: Outcome, seconds: float, command: str) -> CaseRecord:
    return CaseRecord(
        id=case.case_id,
        clause=case.clause.id if case.clause else None,
        level=case.clause.level if case.clause else None,
        status=outcome.status,
        world_size=case.size,
        seconds=round(seconds, 4),
        message="\n\n".join(filter(None, [outcome.summary, outcome.details])),
        ranks=outcome.ranks,
        refused=outcome.refused,
        command=command,
        measurements=[
            Measurement(rank, *each)
            for rank, done in outcome.done.items()
            for each in done.measurements
        ],
        undeclared=outcome.undeclared,
        error_kind=outcome.kinds[0].value if outcome.kinds else "",
        avoided=outcome.avoided,
        profile=case.profile,
        needs=sorted({*map(str, case.needs), *outcome.capabilities}),
        circumstances=[*map(str, outcome.circumstances)],
        effect=outcome.effect,
        site=outcome.site,
        deviation=outcome.finding,
        alone=outcome.alone,
        depends_on=outcome.depends_on,
    )


def attach(report: pytest.TestReport, record: CaseRecord, notes: RunNotes) -> None:
    vars(report).update(
        fsdp_case=msgspec.to_builtins(record), fsdp_notes=msgspec.to_builtins(notes)
    )


def record_in(report: object) -> CaseRecord | None:
    plain = getattr(report, "fsdp_case", None)
    return msgspec.convert(plain, CaseRecord) if plain else None


def notes_in(report: pytest.TestReport) -> RunNotes:
    return msgspec.convert(report.fsdp_notes, RunNotes)


def junit_properties(record: CaseRecord) -> list[tuple[str, object]]:
    return [
        ("fsdp_case", record.id),
        ("fsdp_clause", record.clause or ""),
        ("fsdp_level", str(record.level or "")),
        ("fsdp_status", str(record.status)),
        ("fsdp_profile", str(record.profile or "")),
        ("fsdp_effect", str(record.effect or "")),
        ("fsdp_world_size", record.world_size),
        ("fsdp_ranks", ",".join(map(str, record.ranks))),
    ]
