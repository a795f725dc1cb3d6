"""Fill in the fields that an older report lacks.

It has those facts only in its sentences. Nothing else reads them, and the words here are frozen:
they are those of the release that wrote such reports.
"""

from __future__ import annotations

from typing import Any

from fsdp_conformance.harness.adapter.capabilities import CapabilityKind, select
from fsdp_conformance.harness.spec.status import GapKind, Status

_UNDECLARED = "the adapter does not declare "
_GAPS = {
    "the run was filtered": GapKind.FILTERED,
    "no clause of the specification ran": GapKind.NO_CLAUSE,
    "no world size of 2 or more was asked for": GapKind.ONE_RANK,
    "could not run on this hardware": GapKind.UNDECIDED,
    "skipped": GapKind.UNDECIDED,
    "ended in an error of the harness or the test": GapKind.UNDECIDED,
}


def upgrade(report: dict[str, Any]) -> dict[str, Any]:
    """Changes the plain data of a valid report in place."""
    kinds = {gap["text"]: gap["kind"] for gap in report.get("gaps", ())}
    report["gaps"] = [
        {"kind": kinds.get(text) or _gap_kind(text), "text": text} for text in report["incomplete"]
    ]
    environment, library = report["environment"], report["implementation"]
    environment.setdefault("auto_device", environment["device_reason"].startswith("auto"))
    library.setdefault("traits", select(CapabilityKind.TRAIT, library["capabilities"]))
    library.setdefault("waivers", select(CapabilityKind.WAIVER, library["capabilities"]))
    for case in report["cases"]:
        if case["status"] == Status.UNSUPPORTED and not case["refused"]:
            listed = case["message"].partition(_UNDECLARED)[2]
            case.setdefault("undeclared", listed.split(", ") if listed else [])
    return report


def _gap_kind(text: str) -> GapKind:
    return next((kind for end, kind in _GAPS.items() if text.endswith(end)), GapKind.ACCIDENT)
