"""The files that a run leaves."""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from fsdp_conformance.harness.plugin.earlier_files import EarlierFiles
from fsdp_conformance.harness.plugin.options import Settings, require_writable
from fsdp_conformance.harness.report import markdown
from fsdp_conformance.harness.report.files import replace_file
from fsdp_conformance.harness.report.html import page
from fsdp_conformance.harness.report.model import Report
from fsdp_conformance.harness.spec.status import GapKind


def check_paths(settings: Settings, xml: Path | None) -> None:
    taken = {settings.expect.resolve(): "--fsdp-expect"} if settings.expect else {}
    if settings.baseline and settings.baseline[0].exists():
        taken[settings.baseline[0].resolve()] = "--fsdp-baseline"
    outputs = {"--fsdp-report": settings.report, "--fsdp-html": settings.html, "--junitxml": xml}
    for option, path in outputs.items():
        if path:
            require_writable(option, path)
            if (other := taken.setdefault(path.resolve(), option)) != option:
                raise pytest.UsageError(f"{option}: {path} is also the file of {other}")


def publish(
    report: Report, settings: Settings, earlier: EarlierFiles
) -> tuple[list[str], list[str]]:
    """Write each file, even if another fails. Returns what to say, and what went wrong."""
    notes, problems = [], []
    finished = report.cases and all(gap.kind != GapKind.ACCIDENT for gap in report.gaps)
    for what, path in (("report", settings.report), ("page", settings.html)):
        try:
            if path:
                text = report.as_json() if what == "report" else page.render(report)
                replace_file(path, text, like=earlier.find(path))
                notes.append(f"{what}: {path}")
                if finished:
                    earlier.discard(path)
        except OSError as error:
            problems.append(f"cannot write the {what} {path}: {error}")
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary and any(case.clause for case in report.cases):
        try:
            with open(summary, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(markdown.job_summary(report))
        except OSError as error:
            notes.append(f"cannot add to the job summary {summary}: {error.strerror}")
    return notes, problems
