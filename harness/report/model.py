"""The JSON report. Fields may be added; none is removed or changes its meaning."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from fsdp_conformance.harness.protocol.codec import encode
from fsdp_conformance.harness.protocol.implementation import Implementation
from fsdp_conformance.harness.report.upgrading import upgrade
from fsdp_conformance.harness.spec.clauses import Level
from fsdp_conformance.harness.spec.effects import Effect
from fsdp_conformance.harness.spec.profiles import Profile, ProfileStatus
from fsdp_conformance.harness.spec.status import Alone, GapKind, Status, Verdict

SCHEMA = 1
LARGEST = 256 << 20
"""Bytes. A run in which every case fails with the longest message stays far below this."""

Whole = Annotated[int, Meta(ge=-(2**63) + 1, le=2**63 - 1)]


def _says(description: str) -> Meta:
    return Meta(description=description)


class ReportError(Exception):
    """A file cannot be read as a report; the message says why."""


@dataclass(frozen=True)
class Measurement:
    """A count of bytes that a case recorded."""

    rank: Whole
    series: Annotated[str, _says("`memory`, `ddp memory` or `collectives`.")]
    label: Annotated[str, _says("The moment of a step, or the collective's operation.")]
    bytes: Whole


@dataclass(frozen=True)
class CaseRecord:
    """One test at one world size."""

    id: Annotated[
        str, _says("The clause, its parameters and the world size, wherever the suite lies.")
    ]
    clause: Annotated[str | None, _says("Null for a test that is no clause.")]
    level: Level | None
    status: Status
    world_size: Whole
    seconds: float
    message: str
    ranks: Annotated[list[Whole], _says("The ranks at fault.")]
    refused: Annotated[bool, _says("The adapter refused this combination of options.")]
    command: Annotated[str, _says("For a case that went wrong: what runs it alone.")] = ""
    measurements: list[Measurement] = field(default_factory=list)
    undeclared: Annotated[
        list[str], _says("The capabilities that the case needs and the adapter lacks.")
    ] = field(default_factory=list)
    error_kind: Annotated[
        str,
        _says(
            "Of the first cause, if a rank raised or died: `mismatch`, `ill-conditioned`, "
            "`harness`, `out-of-memory` or `other`. `too-few-devices` if none could start, "
            "`compiled` if the case had to look into a forward that is compiled, and `own-loop` if "
            "it makes single calls of a library that runs only whole loops."
        ),
    ] = ""
    avoided: Annotated[
        list[str], _says("The features that generated scenarios were steered around.")
    ] = field(default_factory=list)
    profile: Annotated[Profile | None, _says("The one that the case counts against.")] = None
    needs: Annotated[list[str], _says("The capabilities that it asks for.")] = field(
        default_factory=list
    )
    circumstances: Annotated[
        list[str], _says("How it was seen to depart from plain training, such as `frozen`.")
    ] = field(default_factory=list)
    effect: Annotated[Effect | None, _says("How the library went wrong, if it did.")] = None
    site: Annotated[
        str, _says("The check that failed, or the error and the function that it is from.")
    ] = ""
    deviation: Annotated[str, _says("The `id` of the known deviation that explains it.")] = ""
    inherited: Annotated[
        str, _says("The baseline's finding in which the case goes wrong in the same way.")
    ] = ""
    alone: Annotated[Alone | None, _says("What it did on fresh ranks, if it had any.")] = None
    depends_on: Annotated[
        str, _says("If it passes alone: the earlier case after which it fails, if one was found.")
    ] = ""

    @property
    def area(self) -> str:
        return self.clause.partition(".")[0] if self.clause else "(own tests)"


@dataclass(frozen=True)
class Environment:
    """Where and how the cases ran."""

    device: str
    device_reason: str
    hardware: str
    backend: str
    torch: str
    python: str
    world_sizes: list[Whole]
    seed: Whole
    full_product: Annotated[
        bool, _says("Every combination of options ran, and not only the default ones.")
    ] = False
    nodes: Whole = 1
    shared_devices: Annotated[
        str, _says("How ranks shared devices. Empty if each had to have its own.")
    ] = ""
    caching_allocator: Annotated[
        bool, _says("`sim` counted bytes as CUDA's allocator would, and not exactly.")
    ] = False
    auto_device: Annotated[bool, _says("The device was left to `auto`.")] = False
    device_plugin: Annotated[str, _says("The class of a device that is not built in.")] = ""
    extended: Annotated[bool, _says("The run had the extended clauses too.")] = False
    cpu_backend: Annotated[bool, _says("The world had gloo for CPU tensors as well.")] = False


@dataclass(frozen=True)
class RunRecord:
    """When and how pytest was called."""

    started: Annotated[str, _says("ISO 8601, in UTC.")]
    finished: str
    options: Annotated[
        list[str], _says("The command line, after the ini file's `addopts` and PYTEST_ADDOPTS.")
    ]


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
    avoid: Annotated[list[str] | None, _says("Null if the entry leaves it to its clause.")] = None
    id: Annotated[str, _says("Of its finding.")] = ""
    title: str = ""
    trigger: str = ""
    workaround: str = ""
    docs: str = ""
    fixed_in: str = ""
    underlying: Annotated[str, _says("The library below, if the entry is one of its own.")] = ""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause, with the cases that go wrong for it."""

    id: str
    title: str
    effect: Annotated[Effect, _says("The worst of its cases'.")]
    cases: Annotated[list[str], _says("Their ids, the smallest case first.")]
    profile: Annotated[Profile | None, _says("The most basic one among its cases'.")] = None
    known: Annotated[bool, _says("A known deviation records it.")] = False
    inherited: Annotated[
        bool | None, _says("The baseline goes wrong in all its cases too. Null without one.")
    ] = None
    underlying: Annotated[
        str, _says("The library below the one under test, if a known deviation of that records it.")
    ] = ""
    trigger: Annotated[
        str, _says("As recorded, or what its cases share and the passing ones lack.")
    ] = ""
    reason: str = ""
    workaround: str = ""
    link: Annotated[str, _says("The bug report.")] = ""
    docs: Annotated[str, _says("Where the library documents the limit.")] = ""
    fixed_in: Annotated[str, _says("A version of the library that no longer has it.")] = ""
    command: Annotated[str, _says("What runs the smallest case alone.")] = ""
    alone: Annotated[Alone | None, _says("What its cases did on fresh ranks.")] = None
    depends_on: Annotated[str, _says("The earlier case after which they fail.")] = ""


@dataclass(frozen=True)
class ProfileRecord:
    """How the library does in one use."""

    name: Profile
    status: ProfileStatus
    reason: Annotated[str, _says("Why it is not `met`, or what to know although it is.")] = ""
    findings: Annotated[list[str], _says("The ids of those that have cases of it.")] = field(
        default_factory=list
    )
    undeclared: Annotated[
        list[str], _says("The capabilities that it requires and the adapter lacks.")
    ] = field(default_factory=list)


@dataclass(frozen=True)
class Gap:
    """A reason why a run does not cover the specification."""

    kind: GapKind
    text: str


@dataclass(frozen=True, kw_only=True)
class Report:
    """Later releases may add fields, so unknown ones are allowed."""

    schema: Whole = SCHEMA
    spec_version: str
    suite_version: str
    verdict: Verdict
    incomplete: Annotated[
        list[str], _says("Why the run does not cover the specification, whatever its verdict.")
    ]
    gaps: Annotated[list[Gap], _says("The same reasons, each with its kind.")] = field(
        default_factory=list
    )
    profiles: Annotated[list[ProfileRecord], _says("Empty under specification 0.1.")] = field(
        default_factory=list
    )
    findings: Annotated[
        list[Finding], _says("The worst first. Each case that went wrong is in exactly one.")
    ] = field(default_factory=list)
    baseline: Annotated[str, _says("The library and version of `--fsdp-baseline`.")] = ""
    implementation: Implementation
    environment: Environment
    runs: Annotated[list[RunRecord], _says("One, or one for each part of a merged report.")] = (
        field(default_factory=list)
    )
    deviations: list[DeviationRecord] = field(default_factory=list)
    unmatched_deviations: Annotated[
        list[str], _says("Patterns of known deviations that match no case.")
    ]
    cases: list[CaseRecord]

    @classmethod
    def read(cls, path: Path) -> Report:
        try:
            with path.open("rb") as file:
                if len(content := file.read(LARGEST + 1)) > LARGEST:
                    raise ReportError(f"{path} is over {LARGEST >> 20} MiB, too large for a report")
        except OSError as error:
            raise ReportError(f"cannot read {path}: {error.strerror}") from None
        return cls.parse(content, path)

    @classmethod
    def parse(cls, content: bytes, path: Path) -> Report:
        try:
            data = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ReportError(f"{path} is not JSON, or is cut short: {error}") from None
        if isinstance(data, dict) and type(data.get("schema")) is int and data["schema"] > SCHEMA:
            raise ReportError(f"{path} has schema {data['schema']}, and needs a newer release")
        try:
            msgspec.convert(data, cls)  # `upgrade` relies on the types.
            return msgspec.convert(upgrade(data), cls)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise ReportError(f"{path} is not a report of this suite: {error}") from None

    def as_json(self) -> str:
        # msgspec alone would leave out the fields that an older report left to their defaults.
        return encode(asdict(self), indent=1) + "\n"


def json_schema() -> str:
    _, parts = msgspec.json.schema_components([Report])
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    title = {"title": f"fsdp-conformance report, schema {SCHEMA}"}
    return encode(head | parts.pop("Report") | title | {"$defs": parts}, indent=1) + "\n"
