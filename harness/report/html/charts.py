"""The cases' measurements, as bars that the page can draw."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fsdp_conformance.harness.report.model import CaseRecord, Measurement

_KINDS = {
    "all_gather": "gathered",
    "broadcast": "gathered",
    "reduce_scatter": "reduced",
    "reduce": "reduced",
    "all_reduce": "reduced",
}


@dataclass(frozen=True)
class Bar:
    kind: str
    label: str
    value: int
    percent: float


@dataclass(frozen=True)
class Chart:
    case: CaseRecord
    rows: dict[str, list[Bar]]


def in_bytes(count: int) -> str:
    power = min(3, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _series(case: CaseRecord, name: str) -> list[Measurement]:
    return [each for each in case.measurements if each.series == name]


def _percent(value: int, most: int) -> float:
    return round(100 * max(value, 0) / max(most, 1), 2)


def memory(cases: Sequence[CaseRecord]) -> list[Chart]:
    """For each moment of a step, the fullest rank under the library and under DDP."""
    found = []
    for case in cases:
        fullest: dict[str, dict[str, int]] = {}
        for kind, series in (("library", "memory"), ("ddp", "ddp memory")):
            for each in _series(case, series):
                moment = fullest.setdefault(each.label, {})
                moment[kind] = max(moment.get(kind, 0), each.bytes)
        if fullest:
            most = max(value for moment in fullest.values() for value in moment.values())
            rows = {
                when: [Bar(kind, when, value, _percent(value, most)) for kind, value in row.items()]
                for when, row in fullest.items()
            }
            found.append(Chart(case, rows))
    return found


def traffic(cases: Sequence[CaseRecord]) -> list[Chart]:
    """For each rank, its collectives in order."""
    found = []
    for case in cases:
        ranks: dict[int, list[Measurement]] = {}
        for each in _series(case, "collectives"):
            ranks.setdefault(each.rank, []).append(each)
        if ranks:
            most = max(sum(each.bytes for each in calls) for calls in ranks.values())
            rows = {
                f"rank {rank}": [
                    Bar(
                        _KINDS.get(each.label, "other"),
                        each.label,
                        each.bytes,
                        _percent(each.bytes, most),
                    )
                    for each in calls
                ]
                for rank, calls in sorted(ranks.items())
            }
            found.append(Chart(case, rows))
    return found
