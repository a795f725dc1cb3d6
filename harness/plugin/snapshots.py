"""Accept expecttest snapshots once for all ranks and all xdist workers."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable, Mapping

from fsdp_conformance.harness.protocol.messages.ranks import Done

Snapshot = tuple[str, int, str, bool]
"""File, line, value, and whether the source has another value."""


def _values(snapshots: Iterable[Snapshot]) -> dict[tuple[str, int], list[str]]:
    """The distinct values seen at each place that needs rewriting."""
    seen = list(snapshots)
    stale = {(file, line) for file, line, _, changed in seen if changed}
    values: dict[tuple[str, int], list[str]] = {place: [] for place in stale}
    for file, line, value, _ in seen:
        if (file, line) in stale and value not in values[file, line]:
            values[file, line].append(value)
    return values


def _conflict(place: tuple[str, int], values: list[str], who: str) -> str:
    return (
        f"the snapshot at {place[0]}:{place[1]} was not accepted, "
        f"since {who} give different values: {values[0]!r} and {values[1]!r}"
    )


def taken(done: Mapping[int, Done]) -> list[Snapshot]:
    return [snapshot for each in done.values() for snapshot in each.snapshots]


def disagreement(done: Mapping[int, Done]) -> str:
    """Why one case's snapshots cannot be accepted, if they cannot."""
    differing = (each for each in _values(taken(done)).items() if len(each[1]) > 1)
    return next((_conflict(place, values, "the ranks") for place, values in differing), "")


def accept(snapshots: Iterable[Snapshot]) -> tuple[list[str], list[str]]:
    """Rewrite the sources. Returns a line for each snapshot accepted, and for each one not."""
    accepted, problems = [], []
    # From the bottom up, so that an edit moves no line that is still to come.
    for (file, line), values in sorted(_values(snapshots).items(), reverse=True):
        import expecttest

        if len(values) > 1:
            problems.append(_conflict((file, line), values, "its cases"))
            continue
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                position = expecttest.PositionInfo(file, line)
                expecttest._accept_output(position, values[0], "")
            accepted.append(f"accepted the snapshot at {file}:{line}")
        except (AssertionError, OSError) as error:
            problems.append(f"the snapshot at {file}:{line} was not accepted: {error}")
    return accepted, problems
