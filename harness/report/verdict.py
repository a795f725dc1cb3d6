"""The rules of the verdict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fsdp_conformance.harness.report.model import CaseRecord, Gap
from fsdp_conformance.harness.report.selection import Selection
from fsdp_conformance.harness.signals import ErrorKind
from fsdp_conformance.harness.spec.clauses import Level
from fsdp_conformance.harness.spec.status import FAULTY, GapKind, Status, Verdict

_UNDECIDED = {
    Status.NOT_RUN: "could not run on this hardware",
    Status.SKIPPED: "skipped",
    Status.ERROR: "ended in an error of the harness or the test",
}

_NOT_FOR_THE_HARDWARE: dict[str, str] = {
    ErrorKind.COMPILED: "could not look into a compiled forward",
    ErrorKind.OWN_LOOP: "could not be asked of a library that owns its loop",
}

ENOUGH_DEVICES = 4


def is_excused(case: CaseRecord, world_sizes: Sequence[int]) -> bool:
    """Whether it lacked devices for more ranks than a complete run needs, or were asked for."""
    lacked = case.status == Status.NOT_RUN and case.error_kind == ErrorKind.TOO_FEW_DEVICES
    return lacked and case.world_size > max(ENOUGH_DEVICES, *world_sizes)


def _required(cases: Sequence[CaseRecord]) -> list[CaseRecord]:
    return [case for case in cases if case.level in (Level.CORE, Level.OPTIONAL)]


def _why_undecided(case: CaseRecord) -> str | None:
    special = _NOT_FOR_THE_HARDWARE.get(case.error_kind) if case.status == Status.NOT_RUN else None
    return special or _UNDECIDED.get(case.status)


def violations(cases: Sequence[CaseRecord]) -> list[CaseRecord]:
    """The cases that make a library not conformant."""
    return [case for case in _required(cases) if case.status in FAULTY]


def gaps(
    cases: Sequence[CaseRecord], selection: Selection, world_sizes: Sequence[int], interrupted: bool
) -> list[Gap]:
    """Each reason why these cases do not show conformance, even if none of them failed."""
    found = [Gap(GapKind.ACCIDENT, "the run was interrupted")] if interrupted else []
    if selection.broken:
        found.append(Gap(GapKind.ACCIDENT, "a file could not be collected"))
    if not (selection.catalogue and any(case.clause for case in cases)):
        return found or [Gap(GapKind.NO_CLAUSE, "no clause of the specification ran")]
    chosen = set(selection.chosen)
    specified = {id for id, (clause, _) in selection.collected.items() if clause}
    if specified - selection.redundant - chosen or selection.uncollected():
        found.append(Gap(GapKind.FILTERED, "the run was filtered"))
    if unreached := chosen.difference(case.id for case in cases):
        found.append(Gap(GapKind.ACCIDENT, f"the run stopped before {len(unreached)} of its cases"))
    if max(world_sizes) < 2:
        found.append(Gap(GapKind.ONE_RANK, "no world size of 2 or more was asked for"))
    counts = Counter(
        _why_undecided(case) for case in _required(cases) if not is_excused(case, world_sizes)
    )
    return found + [
        Gap(GapKind.UNDECIDED, f"{count} required case{'s' * (count > 1)} {what}")
        for what in (*_UNDECIDED.values(), *_NOT_FOR_THE_HARDWARE.values())
        if (count := counts[what])
    ]


def refused_outright(cases: Sequence[CaseRecord], declared: Sequence[str]) -> list[Gap]:
    """A capability of which the adapter refuses every case is only claimed."""
    refused = {each for case in cases if case.refused for each in case.needs}
    shown = {Status.PASSED, Status.UNEXPECTED_PASS, *FAULTY}
    refused -= {each for case in cases if case.status in shown for each in case.needs}
    return [
        Gap(GapKind.REFUSED, f"the adapter declares {each}, and refused every case of it")
        for each in declared
        if each in refused
    ]


def judge(cases: Sequence[CaseRecord], missing: Sequence[Gap]) -> Verdict:
    if violations(cases):
        return Verdict.NOT_CONFORMANT
    return Verdict.INCOMPLETE if missing else Verdict.CONFORMANT
