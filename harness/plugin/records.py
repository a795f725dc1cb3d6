"""What the reports keep of a case."""

from __future__ import annotations

import pytest

from fsdp_conformance.harness.plugin.case import Case
from fsdp_conformance.harness.pool.diagnosis import Outcome
from fsdp_conformance.harness.report.model import CaseRecord, Measurement
from fsdp_conformance.harness.status import FAULTS, Status


def of_case(
    case: Case, outcome: Outcome | None, report: pytest.TestReport, measurements: list[Measurement]
) -> CaseRecord:
    if outcome is None and report.skipped:  # By a mark, before it reached the ranks.
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.wasxfail
        outcome = Outcome(Status.SKIPPED, str(reason).removeprefix("Skipped: "))
    outcome = outcome or Outcome(Status.ERROR, report.longreprtext)
    status, message = outcome.status, "\n\n".join(filter(None, [outcome.summary, outcome.details]))
    if status in FAULTS and hasattr(report, "wasxfail"):
        status = Status.KNOWN_DEVIATION
    elif status == Status.PASSED and report.failed:  # A strict xfail mark.
        status, message = Status.UNEXPECTED_PASS, report.longreprtext
    return CaseRecord(
        id=case.case_id,
        clause=case.clause.id if case.clause else None,
        level=case.clause.level.value if case.clause else None,
        status=status.value,
        world_size=case.size,
        seconds=round(report.duration, 4),
        message=message,
        ranks=outcome.ranks,
        refused=outcome.refused,
        measurements=measurements,
    )


def junit_properties(record: CaseRecord) -> list[tuple[str, object]]:
    return [
        ("fsdp_case", record.id),
        ("fsdp_clause", record.clause or ""),
        ("fsdp_level", record.level or ""),
        ("fsdp_status", record.status),
        ("fsdp_world_size", record.world_size),
        ("fsdp_ranks", ",".join(map(str, record.ranks))),
    ]
