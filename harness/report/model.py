"""The JSON report. Fields may be added; none is removed or changes its meaning."""

from __future__ import annotations

import functools
import json
import os
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

SCHEMA = 1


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

    def uncollected(self) -> list[str]:
        seen = {clause for clause, _ in self.collected.values()}
        return [clause for clause in self.catalogue if clause not in seen]


@dataclass(frozen=True)
class CaseRecord:
    id: str
    clause: str | None
    """None for a test that is no clause."""
    level: str | None
    status: str
    world_size: int
    seconds: float
    message: str
    ranks: list[int]
    """The ranks at fault."""
    refused: bool
    """The adapter refused this combination of options."""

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


@dataclass(frozen=True, kw_only=True)
class Report:
    schema: int = SCHEMA
    spec_version: str
    suite_version: str
    verdict: str
    incomplete: list[str]
    """Why the run does not cover the specification, whatever its verdict."""
    implementation: Library
    environment: Environment
    unmatched_deviations: list[str]
    cases: list[CaseRecord]

    @classmethod
    def read(cls, path: Path) -> Report:
        try:
            data = json.loads(path.read_bytes())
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

    def write(self, path: Path) -> None:
        """Replace `path` in one step, so that a reader never sees half a report."""
        text = json.dumps(asdict(self), indent=1) + "\n"
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
            path.write_text(text)
            return
        path = path.resolve()
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_text(text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _typed(kind: Any, value: Any, where: str) -> Any:
    """`value` as a `kind`. Unknown fields are from a later release, and are passed over."""
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        for each in fields(kind):
            if each.name not in value and each.default is each.default_factory is MISSING:
                raise ValueError(f"{where} lacks `{each.name}`")
        hints = _hints(kind)
        return kind(**{k: _typed(hints[k], v, f"`{k}`") for k, v in value.items() if k in hints})
    if get_origin(kind) is list:
        if isinstance(value, list):
            return [_typed(get_args(kind)[0], item, f"an entry of {where}") for item in value]
    elif isinstance(value, int | float if kind is float else kind):
        return value
    raise ValueError(f"{where} cannot be {type(value).__name__}")


_hints = functools.cache(get_type_hints)
