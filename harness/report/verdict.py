"""The rules of the verdict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fsdp_conformance.harness.clauses import Level
from fsdp_conformance.harness.report.model import CaseRecord, Selection
from fsdp_conformance.harness.status import FAULTS, Status, Verdict

FILTERED = "the run was filtered"
_NO_CLAUSE = "no clause of the specification ran"
_ONE_RANK = "no world size of 2 or more was asked for"
_UNDECIDED = {
    Status.NOT_RUN: "could not run on this hardware",
    Status.SKIPPED: "skipped",
    Status.ERROR: "ended in an error of the harness or the test",
}


def _required(cases: Sequence[CaseRecord]) -> list[CaseRecord]:
    return [case for case in cases if case.level in (Level.CORE, Level.OPTIONAL)]


def violations(cases: Sequence[CaseRecord]) -> list[CaseRecord]:
    """The cases that make a library not conformant."""
    return [case for case in _required(cases) if case.status in {*FAULTS, Status.KNOWN_DEVIATION}]


def gaps(
    cases: Sequence[CaseRecord], selection: Selection, world_sizes: Sequence[int], interrupted: bool
) -> list[str]:
    """Each reason why these cases do not show conformance, even if none of them failed."""
    reasons = ["the run was interrupted"] if interrupted else []
    if selection.broken:
        reasons.append("a file could not be collected")
    if not (selection.catalogue and any(case.clause for case in cases)):
        return reasons or [_NO_CLAUSE]
    chosen = set(selection.chosen)
    dropped = [id for id, (clause, _) in selection.collected.items() if clause and id not in chosen]
    if dropped or selection.uncollected():
        reasons.append(FILTERED)
    if unreached := chosen.difference(case.id for case in cases):
        reasons.append(f"the run stopped before {len(unreached)} of its cases")
    if max(world_sizes) < 2:
        reasons.append(_ONE_RANK)
    counts = Counter(case.status for case in _required(cases))
    return reasons + [
        f"{counts[status]} required case{'s' * (counts[status] > 1)} {what}"
        for status, what in _UNDECIDED.items()
        if counts[status]
    ]


def is_cause(gap: str) -> bool:
    """Whether it tells what befell the run, and not only what was asked for or its cases show."""
    return not gap.endswith((FILTERED, _NO_CLAUSE, _ONE_RANK, *_UNDECIDED.values()))


def judge(cases: Sequence[CaseRecord], missing: Sequence[str]) -> Verdict:
    if violations(cases):
        return Verdict.NOT_CONFORMANT
    return Verdict.INCOMPLETE if missing else Verdict.CONFORMANT
