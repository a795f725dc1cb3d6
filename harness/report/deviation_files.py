"""Read a TOML file of known deviations. Every error names its line."""

from __future__ import annotations

import codecs
import difflib
import re
import tomllib
import traceback
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import msgspec
from packaging.specifiers import SpecifierSet

from fsdp_conformance.harness.report.deviations import Deviation, DeviationError
from fsdp_conformance.harness.report.model import Whole
from fsdp_conformance.harness.spec.scenario_features import ScenarioFeature
from fsdp_conformance.harness.spec.status import FAULTS

FORMAT = 1
LARGEST = 2 << 20
"""Bytes."""
_HEADER = re.compile(r"""\s*\[\[\s*["']?deviation["']?\s*\]\]""")
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")
"""The parser's time and memory grow with the square of a dotted key's length."""
_NO_KEYS = ("place", "message_place", "options_place", "underlying")
_TYPES = {key: kind for key, kind in get_type_hints(Deviation).items() if key not in _NO_KEYS}
_OF_A_FINDING = ("title", "trigger", "workaround", "docs", "fixed_in")
_TEXTS = "text in quotes, or a list of them"
_Setting = bool | Whole | float | str
_SOME = msgspec.Meta(min_length=1)
_WANTED = {
    str: "text in quotes",
    int: "a whole number",
    tuple[str, ...]: _TEXTS,
    tuple[int, ...]: "a whole number, or a list of them",
}


def load_deviations(path: Path) -> list[Deviation]:
    text = _read(path)
    document, lines = _parse(text, path), text.split("\n")
    if (version := document.pop("format", FORMAT)) != FORMAT:
        problem = (
            f"format {_shown(version)} is not known to this release, which reads format {FORMAT}"
        )
        raise DeviationError(f"{path}:{_line_of(lines, 'format')}: {problem}")
    tables = document.pop("deviation", [])
    if document or not (isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        key = next(iter(document), "deviation")
        problem = f"unexpected `{key[:80]}`: each entry starts with the line [[deviation]]"
        raise DeviationError(f"{path}:{_line_of(lines, key)}: {problem}")
    starts = [number for number, line in enumerate(lines, 1) if _HEADER.match(line)]
    if len(starts) != len(tables):  # Inline tables, or a header quoted inside a string.
        starts = [_line_of(lines, "deviation")] * len(tables)
    pairs = zip(tables, starts, strict=True)
    return _sharing_findings([_entry(table, path, lines, start) for table, start in pairs])


def _sharing_findings(entries: Sequence[Deviation]) -> list[Deviation]:
    """A finding is described once, in any of its entries, even one for other versions."""
    findings: dict[str, dict[str, Any]] = {entry.id: {} for entry in entries}
    for entry in entries:
        for key in _OF_A_FINDING:
            if (value := getattr(entry, key)) and findings[entry.id].setdefault(
                key, value
            ) != value:
                problem = f"an earlier entry gives the finding `{entry.id}` another `{key}`"
                raise DeviationError(f"{entry.place}: {problem}")
    return [replace(entry, **findings[entry.id]) for entry in entries]


def _default_id(values: Mapping[str, Any]) -> str:
    """The area, and a digest of what is said, so that it lasts when entries move."""
    area = re.split(r"[^a-z]", values.get("clause", values.get("case"))[0])[0] or "known"
    said = "\n".join(values.get(key, "") for key in ("reason", *_OF_A_FINDING))
    return f"{area}-{zlib.crc32(said.encode()):08x}"


def _parse(text: str, path: Path) -> dict[str, Any]:
    if deep := _DEEP_KEY.search(text):
        position, problem = deep.start(), "a key has over 100 parts"
    else:
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            found = re.search(r"at line (\d+)", str(error))
            line = found[1] if found else text.rstrip("\n").count("\n") + 1
            raise DeviationError(f"{path}:{line}: not valid TOML: {error}") from None
        except (RecursionError, ValueError) as error:  # Only the parser's frames tell where.
            frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
            position = max(each.get("pos", 0) for each in frames)
            nested = isinstance(error, RecursionError)
            problem = "values are nested too deeply" if nested else "a number has too many digits"
    line = text.count("\n", 0, position) + 1
    raise DeviationError(f"{path}:{line}: {problem}")


def _shown(value: object) -> str:
    try:
        text = repr(value)
    except (RecursionError, ValueError):
        return "a value of this size"
    return text if len(text) <= 200 else f"{text[:200]}…"


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise DeviationError(f"cannot read the known deviations {path}: {error.strerror}") from None
    if len(data) > LARGEST:
        raise DeviationError(f"{path} is over {LARGEST >> 20} MiB, too large for known deviations")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise DeviationError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _line_of(lines: Sequence[str], key: str, start: int = 1) -> int:
    pattern = re.compile(rf"""\s*+\[*+\s*+["']?{re.escape(key)}["']?\s*+[=\].]""")
    return next((n for n in range(start, len(lines) + 1) if pattern.match(lines[n - 1])), start)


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
    for key in {"message", "options"}.intersection(values):
        values[f"{key}_place"] = f"{path}:{_line_of(lines, key, start)}"
    values.setdefault("id", _default_id(values))
    return Deviation(place=place, **values)


def _value(key: str, value: Any) -> Any:
    if key not in _TYPES:
        hint = _hint(key, list(_TYPES)) or f"the keys are {', '.join(_TYPES)}"
        raise ValueError(f"unknown key `{key[:80]}`; {hint}")
    if key == "options":
        return _options(value)
    many = _TYPES[key] not in (str, int)
    items = value if many and isinstance(value, list) else [value]
    if key != "message":
        items = [" ".join(item.split()) if isinstance(item, str) else item for item in items]
    wrong_type = ValueError(
        f"`{key}` must be {_WANTED.get(_TYPES[key], _TEXTS)}, not {_shown(value)}"
    )
    if key == "avoid":
        _require_features(items)
    elif not items:
        raise wrong_type
    try:
        typed = msgspec.convert(items if many else items[0], _TYPES[key])
    except msgspec.ValidationError:
        raise wrong_type from None
    for item in items:
        _check(key, item)
    return typed


def _options(table: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    try:
        typed = msgspec.convert(table, dict[str, _Setting | Annotated[list[_Setting], _SOME]])
    except msgspec.ValidationError:
        wanted = "a table such as { fsdp_version = 1 }, with a value or a list for each key"
        raise ValueError(f"`options` must be {wanted}, not {_shown(table)}") from None
    listed = {key: each if isinstance(each, list) else [each] for key, each in typed.items()}
    return tuple(
        (key.replace("-", "_"), tuple(str(value).lower() for value in values))
        for key, values in listed.items()
    )


def _hint(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean `{close[0]}`?" if close else ""


def _require_features(items: Sequence[object]) -> None:
    known = [each.value for each in ScenarioFeature]
    for item in items:
        if isinstance(item, str) and item not in known:
            hint = _hint(item, known) or "`fsdp-conformance fuzz --list-features` lists them"
            raise ValueError(f"`avoid` names no feature {_shown(item)}; {hint}")


def _check(key: str, item: Any) -> None:
    if isinstance(item, int) and item < 1:
        raise ValueError(f"`{key}` must be 1 or more, not {item}")
    if isinstance(item, int) and item >= 2**63:
        raise ValueError(f"`{key}` is too large")
    if item == "" and key not in ("link", *_OF_A_FINDING):
        raise ValueError(f"`{key}` is empty")
    if key == "id" and not re.fullmatch(r"\w[\w./-]{0,99}", item):
        raise ValueError(f"`id` is a short name such as 'stale-weights', not {_shown(item)}")
    if key == "status" and item not in FAULTS:
        raise ValueError(f"`status` must be one of {', '.join(sorted(FAULTS))}, not {_shown(item)}")
    if key == "devices" and not re.fullmatch(r"[a-z][a-z0-9_]*", item):
        raise ValueError(
            f'`devices` lists device types, such as ["cuda", "sim"], not {_shown(item)}'
        )
    if key == "versions":
        _check_versions(item)
    elif key == "message":
        _check_pattern(item)


def _check_versions(text: str) -> None:
    try:
        for specifier in SpecifierSet(text):
            specifier.contains("1")  # Only this parses its version.
    except ValueError:
        raise ValueError(f"`versions` must look like '>=2.11,<2.16', not {_shown(text)}") from None


def _check_pattern(text: str) -> None:
    try:
        re.compile(text)
    except RecursionError:
        raise ValueError("`message` is nested too deeply") from None
    except (re.error, OverflowError, ValueError) as error:
        raise ValueError(f"`message` is not a regular expression: {error}") from None
