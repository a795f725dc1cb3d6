"""Send each case to the ranks, and make pytest's outcome from theirs."""

from __future__ import annotations

import gc
import importlib
import os
import re
import shlex
import shutil
import sys
import uuid
import warnings
from collections.abc import Generator
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pytest

from fsdp_conformance.harness.clauses import Level
from fsdp_conformance.harness.messages import Run, Terminal
from fsdp_conformance.harness.nodes.remote import Node
from fsdp_conformance.harness.plugin import records
from fsdp_conformance.harness.plugin.case import Case, CaseFailed
from fsdp_conformance.harness.plugin.collection import Collection
from fsdp_conformance.harness.plugin.snapshots import agreed_snapshots
from fsdp_conformance.harness.plugin.stage import Stage
from fsdp_conformance.harness.pool.diagnosis import Outcome
from fsdp_conformance.harness.pool.ledger import name_ranks
from fsdp_conformance.harness.pool.pool import Pool, Result
from fsdp_conformance.harness.pool.rank import Rank
from fsdp_conformance.harness.pool.template import TemplateError
from fsdp_conformance.harness.processes import die_with_parent, item_key
from fsdp_conformance.harness.report.model import Measurement
from fsdp_conformance.harness.search.space import Space
from fsdp_conformance.harness.status import FAULTS, IDLE, RED, Status
from fsdp_conformance.harness.target import SHARE

REFUSED_FIXTURES = frozenset(
    {
        *("cache", "pytester", "testdir", "benchmark"),
        *("record_property", "record_testsuite_property", "record_xml_attribute"),
    }
)
"""These act on pytest's own process, so on a rank their effect would be lost."""

_RESULT: pytest.StashKey[tuple[Outcome, dict[str, Any], list[Measurement]]] = pytest.StashKey()


class RankWarning(Warning):
    """A warning that was given on the ranks."""


class Runner:
    """The plugin that does so, in pytest's one process or in each xdist worker."""

    def __init__(self, config: pytest.Config, stage: Stage, collection: Collection) -> None:
        self._config = config
        self._stage = stage
        self._settings = stage.settings
        self._collection = collection
        self._nodes: list[Node] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workerinput"):
            die_with_parent(os.getppid())  # Or a killed controller would leave ranks running.
        _ = self._stage.template
        if not self._config.pluginmanager.has_plugin("dsession"):
            _import_torch()  # The tests need it, and the template is busy with it meanwhile.
        self._nodes = [Node(name, link) for name, link in self._stage.links.items()]
        for node in self._nodes:
            self._config.add_cleanup(partial(_dismiss, node, session))
        _ = self._stage.deviations

    def pytest_collection_finish(self) -> None:
        for case in self._collection.chosen:
            case.run = self._run

    @cached_property
    def _pool(self) -> Pool:
        files = dict.fromkeys(str(case.path) for case in self._collection.chosen)
        if reason := self._stage.template.collect(list(files)):
            self._stage.say(f"ranks will start slowly, importing everything anew: {reason}")
        return Pool(
            self._stage.template,
            self._stage.hello.target,
            timeout=self._settings.timeout,
            isolate=self._settings.isolate,
            say=self._stage.say,
            lend=self._lend_terminal,
            nodes=self._nodes,
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._close_pool()

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if not isinstance(item, Case) and self._stage.hello.target.devices:
            self._close_pool()  # Devices are not held through a test that has no use for them.

    def _close_pool(self) -> None:
        if "_pool" in vars(self):
            self._pool.close()

    def _starts(self) -> int:
        return self._pool.starts if "_pool" in vars(self) else 0

    def _run(self, case: Case) -> None:
        starts = self._starts()
        result = self._dispatch(case)
        self._show(case, result)
        snapshots, conflict = agreed_snapshots(result.done)
        outcome = result.outcome
        if conflict and outcome.status == Status.PASSED:
            outcome = Outcome(Status.FAILED, conflict)
        outcome = self._apply_deviations(case, _apply_level(case, outcome))
        extras = {
            "fsdp_snapshots": snapshots if result.outcome.status == Status.PASSED else [],
            "fsdp_spoiled": result.spoiled,
            "fsdp_starts": self._starts() - starts,
            "fsdp_fatal": result.outcome.summary.partition("\n")[0] if result.fatal else "",
        }
        measurements = [
            Measurement(rank, *each)
            for rank, done in result.done.items()
            for each in done.measurements
        ]
        case.stash[_RESULT] = outcome, extras, measurements
        if result.fatal:
            case.session.shouldfail = f"stopping, since {extras['fsdp_fatal']}"
        if outcome.status in IDLE:
            raise pytest.skip.Exception(outcome.summary)
        if outcome.status == Status.KNOWN_DEVIATION or outcome.expected:
            raise pytest.xfail.Exception(outcome.summary)
        if outcome.status in RED:
            raise CaseFailed(self._explain(case, outcome))

    def _dispatch(self, case: Case) -> Result:
        fixtures = case.test.fixturenames
        if not case.clause and (refused := sorted(REFUSED_FIXTURES.intersection(fixtures))):
            problem = (
                f"the fixture '{refused[0]}' acts on pytest's own process, "
                "so a test that takes fsdp_world cannot use it"
            )
            return Result(Outcome(Status.ERROR, problem))
        if mark := case.get_closest_marker("fsdp_search"):
            return self._search(case, **mark.kwargs)
        return self._attempt(case)

    def _search(self, case: Case, space: Space, examples: int) -> Result:
        from fsdp_conformance.harness.search.engine import PLAN, Plan, Search

        plan = self._config.stash.get(PLAN, Plan())
        conditions = self._stage.conditions(case.size)
        return Search(space, conditions, partial(self._attempt, case), plan).run(examples)

    def _attempt(self, case: Case, example: str = "") -> Result:
        shared = None
        try:
            pool = self._pool
            if "tmp_path" in case.test.fixturenames:
                if self._apart and case.size > 1:
                    return Result(Outcome(Status.NOT_RUN, self._apart))
                shared = str(self._new_folder(re.sub(r"\W", "_", case.name)[:30]))
        except TemplateError as error:
            return Result.stopped_by(error)
        result = pool.run(Run(item_key(case.test), case.case_id, shared, example), case.size)
        if example and shared:
            shutil.rmtree(shared, ignore_errors=True)  # A search would leave thousands.
        return result

    def _new_folder(self, name: str) -> Path:
        folder: Path = self._config._tmp_path_factory.mktemp(name)  # type: ignore[attr-defined]
        return folder

    @cached_property
    def _apart(self) -> str:
        """Why the ranks cannot share a folder, if they cannot."""
        probe = str(self._new_folder(uuid.uuid4().hex)) if self._nodes else ""
        blind = next((node for node in self._nodes if not node.sees(probe)), None)
        advice = "pass a --basetemp on a file system that the nodes share"
        return f"{blind.name} cannot see the first node's tmp_path; {advice}" if blind else ""

    def _apply_deviations(self, case: Case, outcome: Outcome) -> Outcome:
        clause = case.clause.id if case.clause else None
        entries = [
            each for each in self._stage.deviations if each.covers(case.case_id, clause, case.size)
        ]
        if entries and outcome.status == Status.PASSED:
            entry = entries[0]
            summary = f"passed, but {entry.place} expects it to fail: {entry.reason}"
            return Outcome(Status.UNEXPECTED_PASS, summary, "Remove that entry, or narrow it.")
        if entries and outcome.status in FAULTS:
            for entry in entries:
                errors = (outcome.summary, *outcome.others)
                if any(entry.explains(outcome.status, error) for error in errors) or (
                    outcome.memory_fault and entry.expects_memory_fault()
                ):
                    reason = entry.reason + (f" ({entry.link})" if entry.link else "")
                    return Outcome(Status.KNOWN_DEVIATION, reason, outcome.summary, outcome.ranks)
            outcome.details += f"\n\n{entries[0].place} expects this case to fail in another way."
        return outcome

    def _explain(self, case: Case, outcome: Outcome) -> str:
        parts = [outcome.summary]
        if clause := case.clause:
            parts.append(f"Clause {clause.id} ({clause.level}): {clause.text}")
        parts += [outcome.details.strip(), f"To run this case alone:\n  {self._command(case)}"]
        return "\n\n".join(filter(None, parts))

    def _command(self, case: Case) -> str:
        settings, target = self._settings, self._stage.hello.target
        file = os.path.relpath(case.path, self._config.invocation_params.dir)
        words = ["pytest", f"{file}::{case.nodeid.partition('::')[2]}"]
        if case.clause and case.test.module.__name__.startswith("fsdp_conformance."):
            words = ["fsdp-conformance", "run", f"--fsdp-clause={case.case_id}"]
        words += [f"--fsdp-impl={settings.impl}", f"--fsdp-device={target.device}"]
        words += [f"--fsdp-world-size={case.size}"]
        words += [f"--fsdp-backend={settings.backend}"] if settings.backend else []
        words += [SHARE] if settings.share_devices else []
        words += ["--fsdp-sim-allocator=caching"] if settings.caching_allocator else []
        words += ["--fsdp-full-product"] if settings.full_product else []
        words += [f"--fsdp-seed={settings.seed}"] if settings.seed else []
        return shlex.join(words)

    def _show(self, case: Case, result: Result) -> None:
        """Pass the ranks' output and warnings on to pytest."""
        for title, text in result.output.items():
            if self._config.getoption("capture", "no") == "no":
                sys.stdout.writelines(f"\n[{title}] {line}" for line in text.splitlines())
                print()
            else:
                case.add_report_section("call", title, text)
        given: dict[tuple[str, str, int], list[int]] = {}
        for rank, done in result.done.items():
            for text, file, line in done.warnings:
                given.setdefault((text, file, line), []).append(rank)
        for (text, file, line), ranks in given.items():
            warning = RankWarning(f"[{name_ranks(ranks)}] {text}")
            message = warnings.WarningMessage(warning, RankWarning, file, line)
            case.ihook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": message,
                    "when": "runtest",
                    "nodeid": case.nodeid,
                    "location": None,
                }
            )

    def _lend_terminal(self, rank: Rank, granted: bool) -> None:
        if hasattr(self._config, "workerinput"):
            rank.send(Terminal(False, "a debugger needs the terminal, so run without -n"))
            return
        if not granted:
            rank.send(Terminal(False))
            return
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture:
            capture.suspend_global_capture(in_=True)
        print(f"\nfsdp: rank {rank.number} is in the debugger; the deadline is off", flush=True)
        rank.send(Terminal(True), [0, 1])
        if capture:
            capture.resume_global_capture()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, Case) and (
            call.when == "call" or (call.when == "setup" and call.excinfo)
        ):
            outcome, extras, measurements = item.stash.get(_RESULT, (None, {}, []))
            if outcome and outcome.status in IDLE:
                reason = (
                    f"{outcome.status}: " * (outcome.status != Status.SKIPPED) + outcome.summary
                )
                report.longrepr = (str(item.path), (item.location[1] or 0) + 1, reason)
            # Attributes of plain data travel from an xdist worker with the report.
            record = records.of_case(item, outcome, report, measurements)
            if record.status in RED or record.status == Status.KNOWN_DEVIATION:
                record = replace(record, command=self._command(item))
            vars(report).update(extras, fsdp_case=asdict(record))
            item.user_properties += records.junit_properties(record)
            call.excinfo = None  # --pdb has stopped on the rank; here there is nothing to see.
        return report


def _dismiss(node: Node, session: pytest.Session) -> None:
    """All nodes exit alike, so that torchrun and Slurm see one result."""
    node.close(int(session.exitstatus))


def _import_torch() -> None:
    """Import torch out of the garbage collector's sight, which saves a second of a short run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("torch")
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()


def _apply_level(case: Case, outcome: Outcome) -> Outcome:
    if outcome.status == Status.UNSUPPORTED and case.clause and case.clause.level == Level.CORE:
        summary = f"a core clause cannot be refused: {outcome.summary}"
        return Outcome(Status.FAILED, summary, ranks=list(range(case.size)), refused=True)
    return outcome
