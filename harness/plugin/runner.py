"""Run each case: dispatch it, classify its outcome, and tell pytest."""

from __future__ import annotations

import gc
import importlib
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial

import pytest
from _pytest.skipping import xfailed_key

from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.controller.remote import RemoteNode
from fsdp_conformance.harness.plugin import rank_output, records, snapshots
from fsdp_conformance.harness.plugin.case import Case, CaseFailed
from fsdp_conformance.harness.plugin.classify import Expectation, Xfail, classify
from fsdp_conformance.harness.plugin.collection import Collection
from fsdp_conformance.harness.plugin.confirming import Confirmer
from fsdp_conformance.harness.plugin.dispatch import Dispatcher
from fsdp_conformance.harness.plugin.failure_text import command_for, failure_text
from fsdp_conformance.harness.plugin.records import RunNotes
from fsdp_conformance.harness.plugin.session import Session
from fsdp_conformance.harness.protocol.processes import die_with_parent
from fsdp_conformance.harness.report.text import inert, printable
from fsdp_conformance.harness.spec.status import FAULTS, IDLE, RED, Status
from fsdp_conformance.harness.spec.warning_filters import without_errors

_OUTCOME: pytest.StashKey[Outcome] = pytest.StashKey()


class Runner:
    """The plugin that does so, in pytest's one process or in each xdist worker."""

    def __init__(self, config: pytest.Config, session: Session, collection: Collection) -> None:
        self._config = config
        self._session = session
        self._collection = collection
        self._nodes: list[RemoteNode] = []
        self._dispatcher = Dispatcher(config, session, collection, self._nodes)
        self._confirmer = Confirmer(self._dispatcher)
        self._starts_reported = 0

    @pytest.hookimpl(tryfirst=True)
    @without_errors()
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workerinput"):
            die_with_parent(os.getppid())  # Or a killed controller would leave ranks running.
        _ = self._session.fork_server
        if not self._config.pluginmanager.has_plugin("dsession"):
            # The suite's files need it, and the fork server is busy with the adapter meanwhile.
            with _without_gc():
                importlib.import_module("torch.distributed.tensor")
        self._nodes += [RemoteNode(name, link) for name, link in self._session.links.items()]
        for node in self._nodes:
            self._config.add_cleanup(partial(_dismiss, node, session))
        _ = self._session.deviations

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with _without_gc():
            return (yield)

    def pytest_collection_finish(self) -> None:
        for case in self._collection.chosen:
            case.run = self._run

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._dispatcher.release()

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if not isinstance(item, Case) and self._session.hello.target.devices:
            self._dispatcher.release()  # Devices are not held through a test that needs none.

    @without_errors()
    def _run(self, case: Case) -> None:
        expected = self._expected(case)
        outcome = classify(self._confirmer.run(case), expected)
        if outcome.status in FAULTS and not outcome.refused and self._confirms():
            try:
                outcome = self._confirmer.confirm(case, outcome)
            except KeyboardInterrupt:  # The failure is recorded first.
                case.session.shouldstop = "interrupted while a failure was tried again"
            except pytest.fail.Exception:  # A plugin's timeout, which the first try did not reach.
                pass
        case.stash[_OUTCOME] = outcome
        rank_output.pass_on(case, outcome)
        if reason := _why_stop(outcome):
            case.session.shouldfail = f"stopping, since {printable(reason)}"
        if outcome.status in IDLE:
            raise pytest.skip.Exception(inert(outcome.summary))
        if outcome.status == Status.KNOWN_DEVIATION:
            reason = expected.xfail.reason if expected.xfail else ""
            raise pytest.xfail.Exception(inert(reason or outcome.summary))
        if outcome.status in RED:
            raise CaseFailed(failure_text(case, outcome, self._session))

    def _confirms(self) -> bool:
        return self._session.settings.confirm and not self._config.getoption("usepdb", False)

    def _expected(self, case: Case) -> Expectation:
        clause = case.clause
        where = case.case_id, clause.id if clause else None, case.size
        return Expectation(
            case.size,
            clause.level if clause else None,
            [entry for entry in self._session.deviations if entry.covers(*where)],
            _xfail(case),
            self._config.getoption("runxfail", False),
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, Case) and (
            call.when == "call" or (call.when == "setup" and call.excinfo)
        ):
            self._record(item, _outcome_of(item, report, call), report)
            call.excinfo = None  # --pdb has stopped on the rank; here there is nothing to see.
        return report

    def _record(self, case: Case, outcome: Outcome, report: pytest.TestReport) -> None:
        wrong = outcome.status in RED | {Status.KNOWN_DEVIATION}
        command = command_for(case, self._session) if wrong else ""
        record = records.of_case(case, outcome, report.duration, command)
        passed = outcome.status in (Status.PASSED, Status.UNEXPECTED_PASS)
        notes = RunNotes(
            snapshots.taken(outcome.done) if passed else [],
            self._dispatcher.starts - self._starts_reported,
            outcome.replaced,
            _why_stop(outcome),
            bool(outcome.bad_input),
        )
        self._starts_reported = self._dispatcher.starts
        records.attach(report, record, notes)
        case.user_properties += records.junit_properties(record)
        if outcome.status in RED and not report.failed:  # An xfail mark excuses only faults.
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)


def _xfail(case: Case) -> Xfail | None:
    if not (mark := case.stash.get(xfailed_key, None)):
        return None
    named = mark.raises if isinstance(mark.raises, type | tuple) else ()
    return Xfail(mark.reason, mark.strict, mark.raises is None or issubclass(CaseFailed, named))


def _outcome_of(case: Case, report: pytest.TestReport, call: pytest.CallInfo[None]) -> Outcome:
    """That of the ranks, unless the case ended in pytest's own process."""
    outcome = case.stash.get(_OUTCOME, None)
    if outcome:
        del case.stash[_OUTCOME]  # It holds the ranks' output, and a plugin may run the case again.
    if outcome and outcome.status in IDLE:
        reason = f"{outcome.status}: " * (outcome.status != Status.SKIPPED) + outcome.summary
        report.longrepr = (str(case.path), (case.location[1] or 0) + 1, inert(reason))
    ours = (CaseFailed, pytest.skip.Exception, pytest.xfail.Exception)
    if call.excinfo and not call.excinfo.errisinstance(ours):
        summary = f"the case was cut short in pytest's own process: {call.excinfo.exconly()}"
        return Outcome(Status.ERROR, summary, report.longreprtext)
    if outcome and not (outcome.status == Status.PASSED and report.failed):
        return outcome
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.wasxfail
        return Outcome(Status.SKIPPED, reason.removeprefix("Skipped: "))
    return Outcome(Status.ERROR, report.longreprtext)


def _why_stop(outcome: Outcome) -> str:
    return outcome.summary.partition("\n")[0] if outcome.fatal else outcome.bad_input


def _dismiss(node: RemoteNode, session: pytest.Session) -> None:
    """All nodes exit alike, so that torchrun and Slurm see one result."""
    node.close(int(session.exitstatus))


@contextmanager
def _without_gc() -> Iterator[None]:
    """Keep what imports create out of the garbage collector's sight, which saves a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()
