"""Pass the ranks' output and warnings on to pytest."""

from __future__ import annotations

import sys
import warnings

from fsdp_conformance.harness.controller.collective_log import name_ranks
from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.plugin.case import Case
from fsdp_conformance.harness.report.text import inert, printable


class RankWarning(Warning):
    """A warning that was given on the ranks."""


def pass_on(case: Case, outcome: Outcome) -> None:
    for title, text in outcome.output.items():
        if case.config.getoption("capture", "no") == "no":
            sys.stdout.writelines(f"\n[{title}] {line}" for line in inert(text).splitlines())
            print()
        else:
            case.add_report_section("call", title, inert(text))
    given: dict[tuple[str, str, int], list[int]] = {}
    for rank, done in outcome.done.items():
        for text, file, line in done.warnings:
            given.setdefault((text, file, line), []).append(rank)
    for (text, file, line), ranks in given.items():
        warning = RankWarning(f"[{name_ranks(ranks)}] {inert(text)}")
        message = warnings.WarningMessage(warning, RankWarning, printable(file), line)
        case.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "when": "runtest",
                "nodeid": case.nodeid,
                "location": None,
            }
        )
