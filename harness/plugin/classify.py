"""From what the ranks did to the status of the case. Nothing else changes a status."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.plugin.snapshots import disagreement
from fsdp_conformance.harness.report.deviations import Deviation, DeviationError
from fsdp_conformance.harness.spec.clauses import Level
from fsdp_conformance.harness.spec.effects import Effect
from fsdp_conformance.harness.spec.status import FAULTS, Status


@dataclass(frozen=True)
class Xfail:
    """A mark of pytest's whose condition holds."""

    reason: str
    strict: bool
    any_fault: bool
    """It does not name the exceptions that it expects."""


@dataclass(frozen=True)
class Expectation:
    """All that is known of a case before it runs."""

    size: int
    level: Level | None = None
    deviations: Sequence[Deviation] = ()
    """Those that cover it."""
    xfail: Xfail | None = None
    runxfail: bool = False
    """pytest's option: what the test itself expects does not count."""


def classify(seen: Outcome, expected: Expectation) -> Outcome:
    """Pure. The rules apply in this order, each to what the one before has left."""
    for rule in (_snapshots, _level, _effect, _deviations, _xfail):
        seen = rule(seen, expected)
    return seen


def _snapshots(seen: Outcome, _: Expectation) -> Outcome:
    if seen.status == Status.PASSED and (conflict := disagreement(seen.done)):
        return replace(seen, status=Status.FAILED, summary=conflict, effect=Effect.WRONG_RESULT)
    return seen


def _level(seen: Outcome, expected: Expectation) -> Outcome:
    if not (seen.status == Status.UNSUPPORTED and expected.level == Level.CORE):
        return seen
    summary, everyone = f"a core clause cannot be refused: {seen.summary}", range(expected.size)
    failed = replace(seen, status=Status.FAILED, summary=summary, effect=Effect.INTERFACE)
    return replace(failed, ranks=[*everyone], refused=True)


def _effect(seen: Outcome, _: Expectation) -> Outcome:
    """How a process ends, and what the device says, outweigh what a rank raised."""
    if seen.status not in FAULTS:
        return replace(seen, effect=None, site="")
    if seen.status == Status.HUNG:
        return replace(seen, effect=Effect.HANG)
    if seen.status == Status.CRASHED or seen.memory_fault:
        return replace(seen, effect=Effect.CRASH, site="")
    return replace(seen, effect=seen.effect or Effect.EXCEPTION)


def _deviations(seen: Outcome, expected: Expectation) -> Outcome:
    if not expected.deviations or seen.status not in {Status.PASSED, *FAULTS}:
        return seen
    first = expected.deviations[0]
    if seen.status == Status.PASSED:
        if first.underlying:  # The library's own entries come first.
            return seen
        summary = f"passed, but {first.place} expects it to fail: {first.reason}"
        advice = "Remove that entry, or narrow it."
        return replace(seen, status=Status.UNEXPECTED_PASS, summary=summary, details=advice)
    try:
        entry = next((each for each in expected.deviations if _explains(each, seen)), None)
    except DeviationError as error:
        return replace(seen, bad_input=str(error))
    if entry:
        reason = entry.reason + (f" ({entry.link})" if entry.link else "")
        known = replace(seen, status=Status.KNOWN_DEVIATION, refused=False, finding=entry.id)
        return replace(known, summary=reason, details=seen.summary)
    hint = f"{first.place} expects this case to fail in another way."
    return replace(seen, details=f"{seen.details}\n\n{hint}")


def _explains(entry: Deviation, seen: Outcome) -> bool:
    explained = any(entry.explains(seen.status, each) for each in (seen.summary, *seen.others))
    return explained or (seen.memory_fault and entry.expects_memory_fault())


def _xfail(seen: Outcome, expected: Expectation) -> Outcome:
    mark = expected.xfail
    if expected.runxfail:
        return seen
    if seen.status in FAULTS and (seen.expected or (mark and mark.any_fault)):
        return replace(seen, status=Status.KNOWN_DEVIATION)
    if seen.status == Status.PASSED and mark and mark.strict:
        summary = f"[XPASS(strict)] {mark.reason}"
        return replace(seen, status=Status.UNEXPECTED_PASS, summary=summary)
    return seen
