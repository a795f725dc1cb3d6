"""Gather the cases' records into one report, and end the run with its verdict."""

from __future__ import annotations

import os
import platform
import shlex
import signal
import threading
from collections.abc import Generator
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, NoReturn

import pytest

from fsdp_conformance.harness.plugin import ending, publishing, records, snapshots
from fsdp_conformance.harness.plugin.basics import one_failure_for_each_finding
from fsdp_conformance.harness.plugin.collection import Collection
from fsdp_conformance.harness.plugin.earlier_files import EarlierFiles
from fsdp_conformance.harness.plugin.gate import REPORT, demands, shortfalls
from fsdp_conformance.harness.plugin.options import junit_path
from fsdp_conformance.harness.plugin.session import Session
from fsdp_conformance.harness.report import baselines, summary
from fsdp_conformance.harness.report.deviations import unmatched
from fsdp_conformance.harness.report.judging import gaps_of, judged
from fsdp_conformance.harness.report.model import (
    CaseRecord,
    Environment,
    Gap,
    Report,
    ReportError,
    RunRecord,
)
from fsdp_conformance.harness.report.profiles import is_graver
from fsdp_conformance.harness.report.text import counted, inert, printable
from fsdp_conformance.harness.spec.clauses import Level
from fsdp_conformance.harness.spec.status import FAULTS, IDLE, GapKind, Status, Verdict

_MANY_REPLACEMENTS = 20
_WORDS = {
    Status.CRASHED: ("failed", "C"),
    Status.HUNG: ("failed", "H"),
    Status.UNSUPPORTED: ("skipped", "u"),
    Status.NOT_RUN: ("skipped", "n"),
}
"""pytest's category and a letter, for statuses that it has no word for."""


class Recorder:
    """The plugin that does so, in the main process only."""

    def __init__(self, config: pytest.Config, session: Session, collection: Collection) -> None:
        self._config = config
        self._session = session
        self._settings = session.settings
        self._collection = collection
        self._records: dict[str, CaseRecord] = {}
        self._snapshots: list[snapshots.Snapshot] = []
        self._replacements: dict[str, list[str]] = {}
        self._starts = 0
        self._started = _now()
        self._bad_input = False
        self._report: Report | None = None
        self._baseline: Report | None = None
        self._fatal: list[Gap] = []
        self._notes: list[str] = []
        self._problems: list[str] = []
        self._clause_nodes: set[str] = set()
        self._terminal: pytest.TerminalReporter | None = None

    def pytest_sessionstart(self) -> None:
        publishing.check_paths(self._settings, junit_path(self._config.option))
        try:
            self._baseline = self._settings.baseline and baselines.read(*self._settings.baseline)
        except ReportError as error:
            raise pytest.UsageError(inert(f"--fsdp-baseline: {error}")) from None
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _interrupt)
            self._config.add_cleanup(_restore_sigterm)

    def pytest_report_header(self) -> list[str]:
        return [
            *map(printable, summary.header(self._session.hello.implementation, self._environment()))
        ]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if case := records.record_in(report):
            self._record(case)
            if case.clause:
                self._clause_nodes.add(report.nodeid)
            notes = records.notes_in(report)
            self._fatal += [Gap(GapKind.ACCIDENT, notes.fatal)] if notes.fatal else []
            self._bad_input |= notes.bad_input
            self._starts += notes.starts
            self._snapshots += notes.snapshots
            if notes.replaced:
                self._replacements.setdefault(notes.replaced, []).append(case.id)

    def _record(self, case: CaseRecord) -> None:
        """A plugin may run a case again. For a clause that must not hide what went wrong."""
        earlier = self._records.get(case.id, case)
        if case.clause and earlier.status in FAULTS and case.status not in FAULTS:
            self._problems.append(
                f"{case.id} is `{case.status}` on another try, and its first result stands: "
                f"{earlier.status}"
            )
        elif not (case.clause and is_graver(earlier, case)):
            self._records[case.id] = case

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        status = getattr(report, "fsdp_case", {}).get("status")
        if status in _WORDS and not hasattr(report, "wasxfail"):
            # A failure's line in the short summary keeps starting with FAILED, for tools' sake.
            category, letter = _WORDS[status]
            return (
                category,
                letter,
                f"{category.upper()} ({status})" if report.skipped else "FAILED",
            )
        return None

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.USAGE_ERROR or self._only_lists():
            return
        self._notes, rejected = snapshots.accept(self._snapshots)
        self._problems += rejected
        self._notes += [
            f"ranks were replaced after {len(cases)} cases, such as {cases[0]}: {reason}"
            for reason, cases in self._replacements.items()
        ]
        if sum(map(len, self._replacements.values())) >= _MANY_REPLACEMENTS:
            self._notes.append("to keep them, clean up in Sharded.close or Adapter.reset_library")
        self._notes += [f"ranks were started {self._starts} times"] * (self._starts > 1)
        if spared := self._collection.selection.spared():
            count = counted(len(spared), "redundant case")
            self._notes.append(f"{count} did not run; --fsdp-full-product has them")
        target = self._session.hello.target
        if target.passes_over_gpu and self._settings.device == "auto":  # -q hides the header.
            self._notes.append(f"the real accelerator was not used ({target.reason})")
        expected = self._settings.demanded or self._collection.selection.chosen
        self._report = report = self._build(exitstatus == pytest.ExitCode.INTERRUPTED)
        if expected:  # Or a run of other tests would replace the report that the ini file names.
            notes, problems = publishing.publish(
                report, self._settings, EarlierFiles.of(self._config)
            )
            self._config.stash[REPORT] = report
            self._notes += notes
            self._problems += problems
        if demands(self._settings):
            session.exitstatus = exitstatus = self._follow_gates(report, exitstatus, session)
        if self._bad_input:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif exitstatus == pytest.ExitCode.OK and self._problems:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif exitstatus == pytest.ExitCode.OK and expected and _none_ran(report):
            self._problems.append("no case ran on the ranks, so this run shows nothing")
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def _follow_gates(self, report: Report, exitstatus: int, session: pytest.Session) -> int:
        if exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            return exitstatus
        if unmet := shortfalls(self._settings, report):
            self._problems += unmet
            return pytest.ExitCode.TESTS_FAILED
        # What is no fault in a clause of ours, such as a stale deviation, still fails the run.
        specified = self._collection.selection.catalogue
        excused = sum(
            case.status in FAULTS and (case.clause in specified or case.level == Level.RECOMMENDED)
            for case in report.cases
        )
        return pytest.ExitCode.OK if session.testsfailed == excused else exitstatus

    def _only_lists(self) -> bool:
        listing = (
            "collectonly",
            "showfixtures",
            "show_fixtures_per_test",
            "setuponly",
            "setupplan",
        )
        return any(self._config.getoption(name, False) for name in listing)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, object, object]:
        """The result comes after pytest's list of failures, which could push it off the screen."""
        report = self._report
        with (
            one_failure_for_each_finding(terminalreporter, report) as advice,
            ending.warnings_folded(terminalreporter, self._clause_nodes) as warned,
        ):
            result = yield
        if report and (report.cases or self._notes or self._problems):
            notes, problems = [*warned, *self._notes], [*self._problems, *advice]
            ending.summarise(terminalreporter, report, notes, problems)
            self._terminal = terminalreporter
        return result

    @pytest.hookimpl(specname="pytest_sessionfinish", wrapper=True, tryfirst=True)
    def pytest_end_on_verdict(self) -> Generator[None, None, None]:
        """pytest's count of passes would read as the result."""
        yield
        if self._terminal and self._report:
            ending.give_verdict(self._terminal, self._report)

    def _build(self, interrupted: bool) -> Report:
        selection, sizes = self._collection.selection, self._settings.world_sizes
        order = {case: index for index, case in enumerate(selection.chosen)}
        cases = sorted(self._records.values(), key=lambda case: order.get(case.id, 0))
        report = Report(
            spec_version=self._settings.spec,
            suite_version=version("fsdp-conformance"),
            verdict=Verdict.INCOMPLETE,
            incomplete=[],
            implementation=self._session.hello.implementation,
            environment=self._environment(),
            runs=[RunRecord(self._started, _now(), self._options())],
            deviations=[entry.record() for entry in self._session.deviations],
            unmatched_deviations=unmatched(self._session.deviations, selection, sizes),
            cases=cases,
        )
        missing = self._fatal[:1] + gaps_of(report, selection, interrupted)
        if not self._baseline:
            return judged(report, selection, missing)
        report, inherited = baselines.inherit(report, self._baseline)
        return judged(report, selection, missing, inherited)

    def _options(self) -> list[str]:
        added = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
        return [
            *self._config.getini("addopts"),
            *added,
            *map(str, self._config.invocation_params.args),
        ]

    def _environment(self) -> Environment:
        hello = self._session.hello
        return Environment(
            device=hello.target.device,
            device_reason=hello.target.reason,
            hardware=hello.target.model or platform.machine(),
            backend=hello.target.backend,
            torch=hello.torch,
            python=platform.python_version(),
            world_sizes=list(self._settings.world_sizes),
            seed=self._settings.seed,
            full_product=self._settings.full_product,
            extended=self._settings.extended,
            nodes=self._settings.launch.nodes if self._settings.launch else 1,
            shared_devices=hello.target.sharing,
            caching_allocator=hello.target.caching_allocator,
            auto_device=self._settings.device == "auto",
            device_plugin=hello.target.plugin,
            cpu_backend=hello.target.cpu_backend,
        )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _none_ran(report: Report) -> bool:
    return all(case.status in IDLE for case in report.cases)


def _interrupt(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Another one would cost the report.
    raise KeyboardInterrupt("SIGTERM")


def _restore_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
