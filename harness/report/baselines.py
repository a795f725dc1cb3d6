"""The reports that come with the suite, and what a run has in common with another."""

from __future__ import annotations

import gzip
import re
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from fsdp_conformance.harness.report.model import CaseRecord, Finding, Report, ReportError
from fsdp_conformance.harness.spec.status import FAULTY

SUFFIX = ".json.gz"
_SIZE = re.compile(r"w\d+\]$")


def folder() -> Path:
    return Path(str(files("fsdp_conformance.adapters.baselines")))


def shipped() -> list[str]:
    return sorted(path.name.removesuffix(SUFFIX) for path in folder().glob(f"*{SUFFIX}"))


def read(path: Path, given: str | None = None) -> Report:
    """That file, or else the shipped report whose name was `given` for it."""
    name = str(path) if given is None else given
    if path.is_file() or name not in shipped():
        try:
            return Report.read(path)
        except ReportError as error:
            hint = f". The suite ships: {', '.join(shipped())}" * (not path.exists())
            raise ReportError(f"{error}{hint}") from None
    return read_shipped(name)


def read_shipped(name: str) -> Report:
    stored = folder() / f"{name}{SUFFIX}"
    return Report.parse(gzip.decompress(stored.read_bytes()), stored)


def inherit(report: Report, baseline: Report) -> tuple[Report, list[Finding]]:
    """Mark the cases that go wrong as they do in `baseline`. Also gives the findings so named."""
    library = baseline.implementation
    prefix = re.sub(r"\W+", "-", library.name[:30]).strip("-") or "baseline"
    findings = [replace(each, id=f"{prefix}/{each.id}") for each in baseline.findings]
    names = {case: finding.id for finding in findings for case in finding.cases}
    by_id = {case.id: case for case in baseline.cases}
    at_any_size = {_SIZE.sub("", case.id): case for case in baseline.cases}

    def marked(case: CaseRecord) -> CaseRecord:
        theirs = by_id.get(case.id) or at_any_size.get(_SIZE.sub("", case.id))
        if not (theirs and _go_wrong_alike(case, theirs)):
            return replace(case, inherited="")
        return replace(case, inherited=names.get(theirs.id, library.name))

    cases, name = [*map(marked, report.cases)], library.title
    return replace(report, cases=cases, baseline=name), findings


def _go_wrong_alike(ours: CaseRecord, theirs: CaseRecord) -> bool:
    if not (ours.status in FAULTY and theirs.status in FAULTY):
        return False
    untold = not (ours.effect and theirs.effect)  # By an older report.
    return untold or (ours.effect, ours.site) == (theirs.effect, theirs.site)
