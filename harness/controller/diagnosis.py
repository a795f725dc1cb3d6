"""Merge what the ranks said, and what became of them, into one outcome with its first cause."""

from __future__ import annotations

import math
import signal
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fsdp_conformance.harness.controller.collective_log import CollectiveLog, name_ranks
from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.controller.rank_handle import RankHandle
from fsdp_conformance.harness.controller.rank_set import RankSet
from fsdp_conformance.harness.controller.stacks import tidy_stacks
from fsdp_conformance.harness.protocol.messages.ranks import Ended
from fsdp_conformance.harness.protocol.processes import describe_exit
from fsdp_conformance.harness.signals import ErrorKind
from fsdp_conformance.harness.spec import exhaustion, memory_faults
from fsdp_conformance.harness.spec.effects import Effect
from fsdp_conformance.harness.spec.status import IDLE, Status


def fold(texts: Mapping[int, str]) -> dict[str, list[int]]:
    """Each distinct text, with the ranks that gave it."""
    folded: dict[str, list[int]] = {}
    for rank, text in texts.items():
        folded.setdefault(text, []).append(rank)
    return folded


def _sections(texts: Mapping[int, str], title: str = "") -> str:
    return "\n\n".join(
        f"--- {name_ranks(ranks)}{title} ---\n{text}" for text, ranks in fold(texts).items() if text
    )


def _join(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _in_order(errors: Mapping[int, Ended], log: CollectiveLog) -> dict[int, Ended]:
    """By how far each rank came, and then by rank, so that every run names the same first cause.

    How far is told by its collectives, and then by its place in the code, which all ranks share.
    Errors of the harness, as at start-up, can follow from each other without a collective. They
    come before failures, and by the clock."""

    def place(rank: int) -> tuple[int, float, list[int], int]:
        each = errors[rank]
        when = each.when if each.status == Status.ERROR else math.inf
        return log.issued[rank], when, each.lines, rank

    return {rank: errors[rank] for rank in sorted(errors, key=place)}


def diagnose(ranks: RankSet, log: CollectiveLog) -> Outcome | None:
    """The outcome, if anything that the ranks said or did keeps the case from passing."""
    endings = {rank.number: rank.ended for rank in ranks if rank.ended}
    raised = {n: each for n, each in endings.items() if each.status not in IDLE}
    errors = _in_order(raised, log)
    real = {n: each for n, each in errors.items() if not each.peer_lost}
    # A rank that reported its own failure to start exits afterwards.
    dead = [rank for rank in ranks if rank.exit_code is not None and rank.number not in real]
    # What goes wrong after one rank has left the case early may only follow from that.
    lack = next((each for each in endings.values() if each.for_all), None)
    if lack and all(each.when > lack.when for each in real.values()):
        return Outcome(Status.NOT_RUN, lack.summary)
    tracebacks = _sections({n: each.traceback for n, each in real.items()})
    if parting := log.disagreement():
        deaths = [f"Then rank {each.number} {describe_exit(each.exit_code or 0)}." for each in dead]
        summary = f"the ranks issued different collectives, and parted at {parting}"
        everyone = [rank.number for rank in ranks]
        details = _join(*deaths, tracebacks)
        return Outcome(Status.FAILED, summary, details, everyone, effect=Effect.HANG)
    if dead and not real:
        return _crash(dead)
    if errors:
        outcome = _failure(real or errors, log, _finished(ranks))
        if dead:
            crash = _crash(dead)
            details = _join(outcome.details, f"Also, {crash.summary}", crash.details)
            return replace(outcome, details=details)
        return outcome
    return _idleness(endings, len(ranks)) if endings else None


def with_memory_fault(outcome: Outcome, ranks: RankSet, stderr: Mapping[int, str]) -> Outcome:
    """Look for one in what the ranks raised, and in the last words of those that died."""
    for rank in ranks:
        code = rank.exit_code
        last_words = memory_faults.reported_in(stderr[rank.number]) if code is not None else ""
        if last_words and outcome.status == Status.CRASHED:
            outcome = replace(outcome, summary=f"{outcome.summary}, after: {last_words[-300:]}")
        raised = rank.ended and rank.ended.memory_fault
        if raised or last_words or -(code or 0) in memory_faults.SIGNALS:
            return replace(outcome, memory_fault=True)
    return outcome


def with_exhaustion(outcome: Outcome, ranks: RankSet, stderr: Mapping[int, str]) -> Outcome:
    """A fault is none if a rank ran into a limit of the machine."""
    for rank in ranks:
        last_words = stderr[rank.number][-2000:] if rank.exit_code is not None else ""
        if advice := exhaustion.advice(rank.ended.traceback if rank.ended else last_words):
            return replace(outcome, status=Status.ERROR, details=_join(advice, outcome.details))
    return outcome


def _finished(ranks: RankSet) -> list[int]:
    return [rank.number for rank in ranks if rank.finished]


def _crash(dead: Sequence[RankHandle]) -> Outcome:
    causes = {rank.number: describe_exit(rank.exit_code or 0) for rank in dead}
    stacks = {rank.number: tidy_stacks(rank.stacks()) for rank in dead}
    summary = "; ".join(f"{name_ranks(who)} {cause}" for cause, who in fold(causes).items())
    killed = any(rank.exit_code == -signal.SIGKILL for rank in dead)
    kinds = [ErrorKind.OUT_OF_MEMORY if killed else ErrorKind.OTHER]
    return Outcome(Status.CRASHED, summary, _sections(stacks), sorted(causes), kinds=kinds)


def _failure(errors: Mapping[int, Ended], log: CollectiveLog, finished: list[int]) -> Outcome:
    first = next(iter(errors.values()))
    alike = [rank for rank, each in errors.items() if each.summary == first.summary]
    left = log.stranded(finished).difference(finished)
    return Outcome(
        first.status,
        f"{name_ranks(alike)}: {first.summary}",
        _join(
            _sections({rank: each.traceback for rank, each in errors.items()}),
            f"This left {name_ranks(left)} waiting in a collective." if left else "",
        ),
        sorted(errors),
        kinds=[each.kind for each in errors.values()],
        effect=first.effect,
        site=first.site,
        expected=all(each.expected for each in errors.values()),
        others=[each.summary for rank, each in errors.items() if rank not in alike],
    )


def _idleness(endings: Mapping[int, Ended], size: int) -> Outcome:
    first = next(iter(endings.values()))
    alike = [rank for rank, each in endings.items() if each.status == first.status]
    if len(alike) == size:
        return Outcome(
            first.status,
            first.summary,
            undeclared=first.undeclared,
            refused=first.refused,
            kinds=[first.kind] * (first.kind != ErrorKind.OTHER),
        )
    others = name_ranks(set(range(size)).difference(alike))
    summary = (
        f"{name_ranks(alike)} ended as {first.status} ({first.summary}), but {others} did not: "
        "all ranks must take that decision together"
    )
    return Outcome(Status.ERROR, summary, ranks=alike)


def hang(ranks: RankSet, log: CollectiveLog, stuck: Iterable[int], summary: str) -> Outcome:
    """The outcome for ranks that will not finish, with their stacks and open collectives."""
    stuck = sorted(stuck)
    stacks = {n: tidy_stacks(text) or "(no answer)" for n, text in ranks.dump_stacks(stuck).items()}
    if waits := log.describe(_finished(ranks)):
        summary += f". They parted at\n{textwrap.indent(waits, '  ')}"
    return Outcome(Status.HUNG, summary, _sections(stacks, ", stack"), stuck)
