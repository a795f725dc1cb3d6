"""Known deviations: a TOML file of the cases that a library is expected to fail, and why."""

from __future__ import annotations

import codecs
import difflib
import fnmatch
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from fsdp_conformance.harness.memory_faults import MEMORY_FAULT
from fsdp_conformance.harness.report.model import DeviationRecord, Selection
from fsdp_conformance.harness.status import FAULTS, Status

FORMAT = 1
_HEADER = re.compile(r"""\s*\[\[\s*["']?deviation["']?\s*\]\]""")


class DeviationError(Exception):
    """A file cannot be used; the message has its line and the cause."""


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """One `[[deviation]]`. A condition that is left out always holds."""

    place: str
    """The file and line."""
    reason: str
    clause: tuple[str, ...] = ()
    case: tuple[str, ...] = ()
    link: str = ""
    versions: str = ""
    implementations: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    world_sizes: tuple[int, ...] = ()
    min_world_size: int = 1
    status: tuple[str, ...] = ()
    message: str = ""

    def holds_for(self, names: Sequence[str], version: str, device: str) -> bool:
        if self.implementations and not set(names).intersection(self.implementations):
            return False
        if self.devices and device not in self.devices:
            return False
        if not self.versions:
            return True
        try:
            # A nightly or a vendor's build counts as the release that it is named after.
            return SpecifierSet(self.versions).contains(Version(version).base_version)
        except InvalidVersion:
            raise DeviationError(
                f"{self.place}: `versions` needs the library's version, "
                f"but the adapter's `version` is {version!r}"
            ) from None

    def record(self) -> DeviationRecord:
        held = {each.name: getattr(self, each.name) for each in fields(DeviationRecord)}
        plain: Any = {k: list(v) if isinstance(v, tuple) else v for k, v in held.items()}
        return DeviationRecord(**plain)

    def holds_at(self, size: int) -> bool:
        return size >= self.min_world_size and (not self.world_sizes or size in self.world_sizes)

    def covers(self, case: str, clause: str | None, size: int) -> bool:
        by_clause = clause is not None and any(
            fnmatch.fnmatchcase(clause, glob) for glob in self.clause
        )
        by_case = any(matches_case(case, glob) for glob in self.case)
        return (by_clause or by_case) and self.holds_at(size)

    def explains(self, status: str, summary: str) -> bool:
        """Whether a case went wrong in the way that this entry names."""
        as_named = not self.status or status in self.status
        return as_named and re.search(self.message, summary) is not None

    def expects_memory_fault(self) -> bool:
        """Whether it names a touch of freed storage, which may raise or crash, by device."""
        statuses = (Status.FAILED, Status.CRASHED)
        return bool(self.message) and any(self.explains(each, MEMORY_FAULT) for each in statuses)


def matches_case(case: str, glob: str) -> bool:
    return fnmatch.fnmatchcase(case, glob.replace("[", "[[]"))  # Brackets are part of a case's id.


def unmatched(
    entries: Sequence[Deviation], selection: Selection, sizes: Sequence[int]
) -> list[str]:
    """The entries that cover no case, and the patterns that name no clause.

    Whatever may belong to another run is left out: to other files, or to other world sizes.
    """
    cases = [(case, clause, size) for case, (clause, size) in selection.collected.items()]
    clauses = {*selection.catalogue, *(clause for _, clause, _ in cases if clause)}
    stale = []
    for entry in entries if cases else ():
        globs = [*entry.clause, *entry.case]
        named = {g: fnmatch.filter(clauses, g.partition("[")[0]) for g in globs if "::" not in g}
        if named and not selection.catalogue:
            continue
        here = not any(set(found) & set(selection.uncollected()) for found in named.values())
        if here and any(map(entry.holds_at, sizes)) and not any(entry.covers(*c) for c in cases):
            unused = globs
        else:
            unused = [glob for glob, found in named.items() if not found]
        stale += [f"{entry.place}: {glob}" for glob in unused]
    return stale


def load_deviations(path: Path) -> list[Deviation]:
    text = _read(path)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = found[1] if found else text.rstrip("\n").count("\n") + 1
        raise DeviationError(f"{path}:{line}: not valid TOML: {error}") from None
    lines = text.split("\n")
    if (version := document.pop("format", FORMAT)) != FORMAT:
        problem = f"format {version!r} is not known to this release, which reads format {FORMAT}"
        raise DeviationError(f"{path}:{_line_of(lines, 'format')}: {problem}")
    tables = document.pop("deviation", [])
    if document or not (isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        key = next(iter(document), "deviation")
        problem = f"unexpected `{key}`: each entry starts with the line [[deviation]]"
        raise DeviationError(f"{path}:{_line_of(lines, key)}: {problem}")
    starts = [number for number, line in enumerate(lines, 1) if _HEADER.match(line)]
    if len(starts) != len(tables):  # Inline tables, or a header quoted inside a string.
        starts = [_line_of(lines, "deviation")] * len(tables)
    return [_entry(table, path, lines, start) for table, start in zip(tables, starts, strict=True)]


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DeviationError(f"cannot read the known deviations {path}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise DeviationError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _line_of(lines: Sequence[str], key: str, start: int = 1) -> int:
    pattern = re.compile(rf"""\s*\[*\s*["']?{re.escape(key)}["']?\s*[=\].]""")
    numbered = enumerate(lines[start - 1 :], start)
    return next((number for number, line in numbered if pattern.match(line)), start)


def _entry(table: dict[str, Any], path: Path, lines: Sequence[str], start: int) -> Deviation:
    values = {}
    for key, value in table.items():
        try:
            values[key] = _value(key, value)
        except ValueError as error:
            raise DeviationError(f"{path}:{_line_of(lines, key, start)}: {error}") from None
    place = f"{path}:{start}"
    if ("clause" in values) == ("case" in values):
        raise DeviationError(f"{place}: an entry needs either `clause` or `case`, and not both")
    if "reason" not in values:
        raise DeviationError(f"{place}: an entry needs a `reason`")
    return Deviation(place=place, **values)


_KEYS = {field.name: str(field.type) for field in fields(Deviation) if field.name != "place"}


def _value(key: str, value: Any) -> Any:
    if key not in _KEYS:
        close = difflib.get_close_matches(key.lower(), _KEYS, n=1)
        hint = f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(_KEYS)}"
        raise ValueError(f"unknown key `{key}`; {hint}")
    many, kind = _KEYS[key].startswith("tuple"), int if "int" in _KEYS[key] else str
    items = value if many and isinstance(value, list) else [value]
    if not items or any(type(item) is not kind for item in items):
        wanted = "a whole number" if kind is int else "text in quotes"
        raise ValueError(f"`{key}` must be {wanted}{', or a list of them' * many}, not {value!r}")
    if kind is str and key != "message":
        items = [" ".join(item.split()) for item in items]
    for item in items:
        _check(key, item)
    return tuple(items) if many else items[0]


def _check(key: str, item: Any) -> None:
    if isinstance(item, int) and item < 1:
        raise ValueError(f"`{key}` must be 1 or more, not {item}")
    if item == "" and key != "link":
        raise ValueError(f"`{key}` is empty")
    if key == "status" and item not in FAULTS:
        raise ValueError(f"`status` must be one of {', '.join(sorted(FAULTS))}, not {item!r}")
    if key == "devices" and not re.fullmatch(r"[a-z][a-z0-9_]*", item):
        raise ValueError(f'`devices` lists device types, such as ["cuda", "sim"], not {item!r}')
    try:
        if key == "versions":
            SpecifierSet(item)
        elif key == "message":
            re.compile(item)
    except InvalidSpecifier:
        raise ValueError(f"`versions` must look like '>=2.11,<2.16', not {item!r}") from None
    except re.error as error:
        raise ValueError(f"`message` is not a regular expression: {error}") from None
