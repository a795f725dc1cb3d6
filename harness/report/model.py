"""The JSON report. Fields may be added; none is removed or changes its meaning."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

SCHEMA = 1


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


@dataclass(frozen=True)
class Library:
    name: str
    version: str
    adapter: str
    """As given to `--fsdp-impl`."""
    capabilities: list[str]
    undeclared: list[str]
    shims: list[str]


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
