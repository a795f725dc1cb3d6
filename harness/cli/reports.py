"""The commands that work on stored reports."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsdp_conformance.harness.cli.required import required_in, required_today
from fsdp_conformance.harness.plugin.options import choices, require_writable
from fsdp_conformance.harness.report import (
    baselines,
    comparing,
    markdown,
    merging,
    overview,
    verifying,
)
from fsdp_conformance.harness.report.drafting import draft
from fsdp_conformance.harness.report.files import replace_file
from fsdp_conformance.harness.report.html import page
from fsdp_conformance.harness.report.model import Report, ReportError, json_schema
from fsdp_conformance.harness.report.profiles import assess, unmet
from fsdp_conformance.harness.report.summary import refusals, run_lines, verdict_line, wrapped
from fsdp_conformance.harness.report.text import printable
from fsdp_conformance.harness.spec.profiles import Profile
from fsdp_conformance.harness.spec.status import Verdict
from fsdp_conformance.harness.spec.versions import VERSIONS

_REPORT = "a file written by --fsdp-report, or the name of a shipped report, such as torch"


def add_commands(commands: Any) -> None:
    def add(name: str, command: Callable[[argparse.Namespace], int], text: str) -> Any:
        parser = commands.add_parser(name, help=text, description=text)
        parser.set_defaults(command=command)
        return parser.add_argument

    option = add("verify", _verify, "recompute a report's verdict, and reject one that lacks cases")
    option("report", type=Path, help=_REPORT)
    option("--require-complete", action="store_true", help="exit 1 if a required case was not run")
    option("--require-conformant", action="store_true", help="exit 1 on any other verdict too")
    option("--require-profile", metavar="NAME,...", help="exit 1 unless each is met")

    option = add("compare", _compare, "show reports side by side")
    option("baseline", type=Path, help=_REPORT)
    option("reports", nargs="+", type=Path, help="those to compare with it")
    option("--fail-on-regression", action="store_true", help="exit 1 if a case has got worse")

    option = add("merge", _merge, "join the reports of a run that was split over runners")
    option("reports", nargs="+", type=Path, help=_REPORT)
    option("-o", "--output", type=Path, required=True, help="the joined report")

    option = add("html", _html, "write a report as one self-contained page")
    option("report", type=Path, help=_REPORT)
    option("-o", "--output", type=Path, required=True, help="the page")

    option = add("results", _results, "print profiles and areas against reports as Markdown")
    option("reports", nargs="+", type=Path, help=_REPORT)

    option = add("findings", _findings, "print each report's findings as Markdown")
    option("reports", nargs="+", type=Path, help=_REPORT)

    option = add("draft-expect", _draft_expect, "draft known deviations from a report")
    option("report", type=Path, help=_REPORT)
    option("-o", "--output", type=Path, help="a new file; by default it is printed")

    add("schema", lambda _: show(json_schema()), "print the report's JSON Schema")


def show(text: str) -> int:
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    return 0


def _lines(lines: Sequence[str]) -> None:
    show("".join(f"{printable(line)}\n" for line in lines))


def _prepare(output: Path, inputs: Sequence[Path]) -> None:
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise ReportError(f"{output} is also an input, and would be lost")
    require_writable("--output", output)


def _shown(path: Path) -> Report:
    """A report whose verdict is about to be repeated."""
    report = baselines.read(path)
    for objection in _objections(report):
        raise ReportError(f"{path} is rejected: {objection}")
    report = _reassessed(report)
    if report.gaps or report.spec_version not in VERSIONS:
        return report
    gaps = verifying.all_gaps(report, required_in(report))
    return replace(report, gaps=gaps, incomplete=[gap.text for gap in gaps])


def _reassessed(report: Report) -> Report:
    """So that no profile is shown as `met` on the report's word alone."""
    if not (report.profiles and report.spec_version in VERSIONS):
        return report
    whole = required_in(report).selection
    cases = [replace(case, profile=whole.profiles.get(case.id)) for case in report.cases]
    return replace(report, profiles=assess(replace(report, cases=cases), whole))


def _objections(report: Report) -> Iterator[str]:
    """A part of a run may be shown, but it cannot be `conformant`."""
    if report.verdict == Verdict.CONFORMANT:
        return verifying.objections(report, required_in)
    return verifying.false_verdict(report, report.gaps)


def _verify(options: argparse.Namespace) -> int:
    given = options.require_profile
    names = [] if given is None else given.replace(",", " ").split() or [given]
    wanted = choices("--require-profile", names, Profile)
    report = baselines.read(options.report)
    if objections := list(verifying.objections(report, required_in)):
        _lines([f"{options.report} is rejected:", *(f"  {each}" for each in objections)])
        return 1
    found = verifying.all_gaps(report, required_in(report))
    gaps = [f"incomplete: {gap.text}" for gap in found]
    verified = f"verified: all {len(report.cases)} cases are there"
    if added := len(required_today(report).clauses) - len(required_in(report).clauses):
        verified += f"; release {report.suite_version} had {added} fewer than this one"
    runs = [f"ran {line}" for line in run_lines(report)] or ["the report does not say when it ran"]
    short = unmet(report, wanted)
    _lines([verified, *runs, *overview.profile_lines(report), *wrapped(refusals(report))])
    _lines([*gaps, *short, verdict_line(report)])
    if short or (options.require_complete and gaps):
        return 1
    return int(options.require_conformant and report.verdict != Verdict.CONFORMANT)


def _compare(options: argparse.Namespace) -> int:
    paths = [options.baseline, *options.reports]
    named = {str(path): _reassessed(baselines.read(path)) for path in paths}
    lines, worse = comparing.side_by_side(named), False
    for name, report in named.items():
        lines += [f"the verdict of {name} does not hold: {each}" for each in _objections(report)]
    baseline = named.pop(str(options.baseline))
    for name, report in named.items():
        found = comparing.regressions(baseline, report)
        worse |= bool(found)
        lines += comparing.inheritance(baseline, report, name)
        lines += ["", f"regressions in {name}: {len(found) or 'none'}"]
        lines += [f"  {each}" for each in found] if options.fail_on_regression else []
    _lines(lines)
    return int(worse and options.fail_on_regression)


def _merge(options: argparse.Namespace) -> int:
    _prepare(options.output, options.reports)
    report = merging.merge(
        {str(path): baselines.read(path) for path in options.reports}, required_in
    )
    replace_file(options.output, report.as_json())
    _lines([*(f"incomplete: {each}" for each in report.incomplete), verdict_line(report)])
    return 0


def _html(options: argparse.Namespace) -> int:
    _prepare(options.output, [options.report])
    replace_file(options.output, page.render(_shown(options.report)))
    return 0


def _results(options: argparse.Namespace) -> int:
    return show(markdown.results([*map(_shown, options.reports)]))


def _findings(options: argparse.Namespace) -> int:
    return show(markdown.findings([*map(_shown, options.reports)]))


def _draft_expect(options: argparse.Namespace) -> int:
    text = draft(baselines.read(options.report))
    if options.output is None:
        return show(text)
    if options.output.exists():
        raise FileExistsError(f"{options.output} exists, and its reasons would be lost")
    require_writable("--output", options.output)
    replace_file(options.output, text)
    return 0
