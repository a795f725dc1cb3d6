"""Show a run's progress by area, in place of a letter for each case."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import pytest

from fsdp_conformance.harness.plugin.basics import BASICS
from fsdp_conformance.harness.plugin.collection import Collection
from fsdp_conformance.harness.plugin.records import record_in
from fsdp_conformance.harness.report.text import counted, inert
from fsdp_conformance.harness.spec.status import RED

_INDENT, _WIDTH = 10, 72
_ROOM = len(" 999")


@dataclass
class _Group:
    """The cases of one area at one world size."""

    heading: str
    area: str
    cases: set[str] = field(default_factory=set)


class AreaProgress:
    """The plugin that does so. It leaves -q, -v, -s and runs with other tests to pytest."""

    def __init__(self, terminal: pytest.TerminalReporter, collection: Collection) -> None:
        self._terminal = terminal
        self._collection = collection
        self._groups: deque[_Group] = deque()
        self._ended: dict[str, bool] = {}
        """By case id, whether it failed."""
        self._shown = 0
        self._column = 0
        self._session: pytest.Session | None = None

    @staticmethod
    def suits(terminal: object, config: pytest.Config) -> bool:
        is_plain = config.get_verbosity(pytest.Config.VERBOSITY_TEST_CASES) == 0
        is_captured = config.getoption("capture", "no") != "no"
        return type(terminal) is pytest.TerminalReporter and is_plain and is_captured

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._session = session
        try:
            return (yield)
        finally:
            if self._groups:  # The run stops early.
                self._close(self._groups[0])
                self._end_line()
                self._groups.clear()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self) -> None:
        """Under xdist the cases are known only now."""
        session, self._session = self._session, None
        selection = self._collection.selection
        if not session or session.testscollected != len(selection.chosen):
            return
        cases: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for name in selection.chosen:
            clause, size = selection.collected[name]
            if not clause:
                return
            heading = "basics" if clause in BASICS else counted(size, "rank")
            cases[heading, clause.partition(".")[0]].add(name)
        self._groups += (_Group(*key, names) for key, names in cases.items())
        self._terminal.showfspath = False
        self._terminal.ensure_newline()
        self._open(self._groups[0], is_new=True)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_report_teststatus(self) -> Generator[None, Any, Any]:
        category, *words = yield
        return (category, "", "") if self._groups else (category, *words)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if case := record_in(report):
            self._ended[case.id] = self._ended.get(case.id, False) or case.status in RED

    def pytest_runtest_logfinish(self) -> None:
        groups = self._groups
        while groups and groups[0].cases <= self._ended.keys():
            self._close(done := groups.popleft())
            if groups:
                self._open(groups[0], is_new=groups[0].heading != done.heading)
            else:
                self._end_line()

    def _open(self, group: _Group, is_new: bool) -> None:
        if self._column and (is_new or self._column + len(group.area) + _ROOM > _WIDTH):
            self._end_line()
        if not self._column:
            self._write((group.heading * is_new).ljust(_INDENT))
        self._write(inert(group.area))

    def _close(self, group: _Group) -> None:
        ended = [self._ended[name] for name in group.cases if name in self._ended]
        self._shown += len(ended)
        self._write(f" {len(ended)}")
        if any(ended):
            self._write(f" ({sum(ended)} failed)", red=True)
        self._write("  ")

    def _end_line(self) -> None:
        share = 100 * self._shown // len(self._collection.selection.chosen)
        self._write(f"{' ' * (_WIDTH + 1 - self._column)}[{share:3}%]\n")
        self._column = 0

    def _write(self, text: str, **markup: bool) -> None:
        self._terminal.write(text, flush=True, **markup)
        self._column += len(text)
