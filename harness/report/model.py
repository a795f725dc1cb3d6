"""The JSON report. Fields may be added; none is removed or changes its meaning."""

from __future__ import annotations

import functools
import json
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from fsdp_conformance.harness.clauses import Level
from fsdp_conformance.harness.status import Status, Verdict

SCHEMA = 1
LARGEST = 256 << 20
"""Bytes. A run in which every case fails with the longest message stays far below this."""


class ReportError(Exception):
    """A file cannot be read as a report; the message says why."""


@dataclass
class Selection:
    """What a run set out to do. Plain data, since it comes from the xdist workers."""

    chosen: list[str] = field(default_factory=list)
    """The ids of the cases to run."""
    collected: dict[str, list[Any]] = field(default_factory=dict)
    """The clause and world size of each case, filtered out or not."""
    catalogue: list[str] = field(default_factory=list)
    """The ids of all clauses of the specification. Empty if no clause was collected."""
    broken: bool = False
    """Some file could not be collected, so `catalogue` is empty too."""

    def uncollected(self) -> list[str]:
        seen = {clause for clause, _ in self.collected.values()}
        return [clause for clause in self.catalogue if clause not in seen]


@dataclass(frozen=True)
class Measurement:
    rank: int
    series: str
    """`memory`, `ddp memory` or `collectives`."""
    label: str
    """The moment of a step, or the collective's operation."""
    bytes: int


@dataclass(frozen=True)
class CaseRecord:
    id: str
    """The clause, its parameters and the world size; the same wherever the suite is installed."""
    clause: str | None
    """None for a test that is no clause."""
    level: str | None = field(metadata={"enum": [*Level, None]})
    status: str = field(metadata={"enum": [*Status]})
    world_size: int
    seconds: float
    message: str
    ranks: list[int]
    """The ranks at fault."""
    refused: bool
    """The adapter refused this combination of options."""
    command: str = ""
    """For a case that went wrong: what runs it alone."""
    measurements: list[Measurement] = field(default_factory=list)

    @classmethod
    def from_plain(cls, data: object) -> CaseRecord:
        record: CaseRecord = _typed(cls, data, "a case")
        return record

    @property
    def area(self) -> str:
        return self.clause.partition(".")[0] if self.clause else "(own tests)"


@dataclass(frozen=True)
class Library:
    name: str
    version: str
    adapter: str
    """As given to `--fsdp-impl`."""
    capabilities: list[str]
    undeclared: list[str]
    shims: list[str]
    cuda_on_sim: bool = False
    """The library's calls to CUDA were pointed at the simulator."""


@dataclass(frozen=True)
class Environment:
    device: str
    device_reason: str
    hardware: str
    backend: str
    torch: str
    python: str
    world_sizes: list[int]
    seed: int
    full_product: bool = False
    """Every combination of options ran, and not only every pair."""
    nodes: int = 1
    shared_devices: str = ""
    """How ranks shared devices. Empty if each had to have its own."""
    caching_allocator: bool = False
    """`sim` counted bytes as CUDA's allocator would, and not exactly."""


@dataclass(frozen=True)
class DeviationRecord:
    """An entry of a file of known deviations that holds for this library on this device."""

    clause: list[str]
    case: list[str]
    reason: str
    link: str
    world_sizes: list[int]
    min_world_size: int
    status: list[str]
    message: str


@dataclass(frozen=True, kw_only=True)
class Report:
    schema: int = SCHEMA
    spec_version: str
    suite_version: str
    verdict: str = field(metadata={"enum": [*Verdict]})
    incomplete: list[str]
    """Why the run does not cover the specification, whatever its verdict."""
    implementation: Library
    environment: Environment
    deviations: list[DeviationRecord] = field(default_factory=list)
    unmatched_deviations: list[str]
    """Patterns of known deviations that match no case."""
    cases: list[CaseRecord]

    @classmethod
    def read(cls, path: Path) -> Report:
        try:
            with path.open("rb") as file:
                if len(content := file.read(LARGEST + 1)) > LARGEST:
                    raise ReportError(f"{path} is over {LARGEST >> 20} MiB, too large for a report")
            data = json.loads(content)
        except OSError as error:
            raise ReportError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise ReportError(f"{path} is not JSON, or is cut short: {error}") from None
        if isinstance(data, dict) and type(data.get("schema")) is int and data["schema"] > SCHEMA:
            raise ReportError(f"{path} has schema {data['schema']}, and needs a newer release")
        try:
            report: Report = _typed(cls, data, "the report")
        except ValueError as error:
            raise ReportError(f"{path} is not a report of this suite: {error}") from None
        return report

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"


def _typed(kind: Any, value: Any, where: str) -> Any:
    """`value` as a `kind`. Unknown fields are from a later release, and are passed over."""
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        for each in fields(kind):
            if each.name not in value and each.default is each.default_factory is MISSING:
                raise ValueError(f"{where} lacks `{each.name}`")
            if each.metadata and value[each.name] not in each.metadata["enum"]:
                raise ValueError(f"`{each.name}` cannot be {value[each.name]!r:.60}")
        hints = _hints(kind)
        return kind(**{k: _typed(hints[k], v, f"`{k}`") for k, v in value.items() if k in hints})
    if get_origin(kind) is list:
        if isinstance(value, list):
            return [_typed(get_args(kind)[0], item, f"an entry of {where}") for item in value]
    elif isinstance(value, int | float if kind is float else kind):
        if isinstance(value, int) and abs(value) >= 2**63:
            raise ValueError(f"{where} is too large")
        return value
    raise ValueError(f"{where} cannot be {type(value).__name__}")


_hints = functools.cache(get_type_hints)
