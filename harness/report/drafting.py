"""Draft a file of known deviations from the failures in a report."""

from __future__ import annotations

import json
import re

from packaging.version import InvalidVersion, Version

from fsdp_conformance.harness.report.deviation_files import FORMAT
from fsdp_conformance.harness.report.model import CaseRecord, Report
from fsdp_conformance.harness.report.text import first_cause
from fsdp_conformance.harness.spec.status import FAULTS

_NUMBER = re.compile(r"(?<!\w)-?(?:0x[0-9a-f]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
_LONGEST = 90


def draft(report: Report) -> str:
    """An entry for each way in which a clause fails. It covers those cases and no others."""
    groups: dict[tuple[str | None, str, str], list[CaseRecord]] = {}
    for case in report.cases:
        if case.status in FAULTS:
            groups.setdefault((case.clause, case.status, _pattern(case)), []).append(case)
    findings = {name: each for each in report.findings for name in each.cases}
    library = report.implementation
    changed = {key: library.options.get(key, "") for key in library.changed_options}
    lines = ["# Drafted from a report. Give each entry its real reason.", f"format = {FORMAT}"]
    for (clause, status, pattern), cases in groups.items():
        entry: dict[str, object] = {"case": [case.id for case in cases]}
        seen = sum(case.clause == clause for case in report.cases)
        if clause and not report.incomplete and len(cases) == seen:
            entry = {"clause": clause, "world_sizes": sorted({case.world_size for case in cases})}
        entry |= {"id": findings[cases[0].id].id} if cases[0].id in findings else {}
        entry["reason"] = f"Not yet explained: {first_cause(cases[0].message)[:200]}"
        entry |= _versions(report.implementation.version)
        entry |= {"options": changed} if changed else {}
        entry |= {"devices": [report.environment.device], "status": status}
        entry |= {"message": pattern} if pattern else {}
        lines += ["", "[[deviation]]", *(f"{key} = {_toml(value)}" for key, value in entry.items())]
    return "\n".join(lines) + "\n"


def _pattern(case: CaseRecord) -> str:
    """The start of the message, without what may change from run to run."""
    words = _NUMBER.split(re.split(r"[;,] |: \d+ of \d+", first_cause(case.message))[0][:_LONGEST])
    return r"\S+".join(re.escape(word).replace("\\ ", " ") for word in words)


def _versions(version: str) -> dict[str, object]:
    try:
        return {"versions": f"=={Version(version).base_version}"}
    except InvalidVersion:
        return {}


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_toml(key)} = {_toml(each)}' for key, each in value.items())} }}"
    if isinstance(value, list) and len(value) > 1 and isinstance(value[0], str):
        return "[\n" + "".join(f"    {_toml(item)},\n" for item in value) + "]"
    # JSON's escapes are TOML's too, except that TOML forbids lone surrogates.
    text = json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()
    shown = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)
    return shown.replace("##", "#\\u0023")  # A printed draft must not command a CI system.
