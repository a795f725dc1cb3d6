"""A rank: a pytest session of its own, which runs the tests that it is told to.

So fixtures, marks, warning filters and assertion rewriting are pytest's own, and no test or
parameter is ever pickled.
"""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, NoReturn

import pytest
import torch.distributed as dist
from _pytest.runner import runtestprotocol
from torch._C._distributed_c10d import FileStore

from fsdp_conformance.harness.adapter.base import Adapter
from fsdp_conformance.harness.probes import collectives, tensors
from fsdp_conformance.harness.protocol.codec import encode
from fsdp_conformance.harness.protocol.collective import Collective
from fsdp_conformance.harness.protocol.launch import Launch
from fsdp_conformance.harness.protocol.messages.base import Ready
from fsdp_conformance.harness.protocol.messages.fork_server import Start
from fsdp_conformance.harness.protocol.messages.ranks import (
    CheckGroup,
    Done,
    Ended,
    Observed,
    Run,
    Settle,
)
from fsdp_conformance.harness.protocol.processes import item_key, with_options
from fsdp_conformance.harness.protocol.target import Target
from fsdp_conformance.harness.signals import NotRunHere
from fsdp_conformance.harness.spec.circumstances import Circumstance
from fsdp_conformance.harness.spec.clauses import is_built_in
from fsdp_conformance.harness.spec.status import Status
from fsdp_conformance.harness.spec.warning_filters import filters_for, without_errors
from fsdp_conformance.harness.testing.observations import Observations
from fsdp_conformance.harness.testing.world import World
from fsdp_conformance.harness.worker import endings, hardware, snapshots
from fsdp_conformance.harness.worker.debugger import Debugger
from fsdp_conformance.harness.worker.forking import NewRank, report_stacks
from fsdp_conformance.harness.worker.group_check import check_group
from fsdp_conformance.harness.worker.logs import Logs
from fsdp_conformance.harness.worker.resets import InitialState

_MOST_WARNINGS = 50
_A_DAY = 86_400

# What pytest's own process does for the run, a rank must not do again.
_NEUTRAL_OPTIONS: dict[str, object] = {
    "numprocesses": None,
    "dist": "no",
    "tx": [],
    "distload": False,
    "xmlpath": None,
    "lf": False,
    "failedfirst": False,
    "stepwise": False,
    "cacheclear": False,
    "usepdb": False,
    "trace": False,
    "pyargs": False,
    "basetemp": None,
    "debug": None,
    "log_file": os.devnull,
    "no_cov": True,
    "timeout": 0,
    "maxfail": 0,
    "color": "no",
    # pytest's other styles take the repr of every argument, and spend longer than a case does.
    "tbstyle": "native",
}


def run(
    start: Start, target: Target, files: list[str], adapter: Adapter, fork: Callable[[], NewRank]
) -> NoReturn:
    """Collect `files`, then call `fork` and serve as the rank that it returns."""
    snapshots.install()
    collectives.install()
    tensors.guard_repr()
    args = with_options(start.args, "--capture=no", "--assert=rewrite")
    code = pytest.main(args, plugins=[RankSession(start, target, files, adapter, fork)])
    sys.exit(f"pytest ended in a rank before any case ran, with {code!r}")


class RankSession:
    """The plugin that turns a pytest session into a rank."""

    __name__ = "fsdp-worker"

    def __init__(
        self,
        start: Start,
        target: Target,
        files: list[str],
        adapter: Adapter,
        fork: Callable[[], NewRank],
    ) -> None:
        self._start = start
        self._target = target
        self._files = files
        self._adapter = adapter
        self._fork = fork
        self._items: dict[str, pytest.Item] = {}
        self._collection_errors: list[str] = []
        self._order: Run | None = None
        self._ending: Ended | None = None
        self._log_is_whole = True
        self._unclosed: World | None = None
        self._measurements: list[tuple[str, str, int]] = []
        self._warnings: dict[tuple[str, str, int], None] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        self._post_mortem = bool(config.getoption("usepdb", False))
        vars(config.option).update(_NEUTRAL_OPTIONS)
        config.args = self._files
        if config.pluginmanager.has_plugin("rerunfailures"):
            # It would repeat a test on one rank alone, and its thread would rule out forking.
            config.pluginmanager.set_blocked("rerunfailures")
            config.addinivalue_line("markers", "flaky: acts in pytest's own process")
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        # Registered last, so that its fixtures take the place of the built-in ones.
        session.config.pluginmanager.register(_Fixtures(self), "fsdp-worker-fixtures")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[item_key(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collection_errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        session.config.option.runxfail = True  # xfail is judged over all ranks together.
        self._rank = self._fork()
        try:
            self._join(session.config)
            self._serve(session.config)
        except EOFError:
            pass
        except BaseException as error:
            traceback.print_exc()
            self._end(endings.of_harness(error))
        os._exit(1)

    @without_errors()
    def _join(self, config: Any) -> None:
        order = self._rank.order
        report_stacks(self._rank.files)
        config._tmp_path_factory._given_basetemp = Path(f"{order.store}-rank{order.rank}")
        self._logs = Logs(config)
        self._debugger = Debugger(self._rank.channel, order.rank, self._start.debug_rank)
        across_nodes = bool(order.rendezvous)
        os.environ.update(self._target.rank_environment(order.rank, order.local_size, across_nodes))
        if order.rendezvous and (launch := Launch.detect()):
            store = launch.connect(_A_DAY, room=order.rendezvous)
        else:
            store = FileStore(order.store, order.size)
        self._device = hardware.join(
            self._target, order.device_index, order.rank, order.size, store
        )
        self._side_group = hardware.side_group()
        self._rank.channel.send(Ready())

    @without_errors()
    def _check_group(self) -> None:
        check_group(self._device.torch_device)
        collectives.listen(self._write_collective, self._side_group)
        collectives.guard(self._device, self._target.backend, self._cannot_run)
        self._initial = InitialState(self._device, self._start.seed)

    def _serve(self, config: pytest.Config) -> NoReturn:
        channel = self._rank.channel
        while True:
            message = channel.receive()
            if isinstance(message, Run):
                self._run(message)
                found = list(self._warnings), snapshots.take(), self._measurements
                channel.send(Done(*found, self._log_is_whole))
            elif isinstance(message, Settle):
                if reporter := config.pluginmanager.get_plugin("terminalreporter"):
                    reporter.stats.clear()
                self._settle(message.after_failure)
            elif isinstance(message, CheckGroup):
                self._check_group()
                channel.send(Ready())

    @without_errors()
    def _settle(self, after_failure: bool) -> None:
        world, self._unclosed = self._unclosed, None
        try:
            if world and after_failure:
                world.close()
            del world
            self._adapter.reset_library()
            if after_failure:
                check_group(self._device.torch_device)
            self._rank.channel.send(Ready(self._initial.restore(after_failure)))
        except Exception as error:
            traceback.print_exc()
            self._rank.channel.send(endings.of_reset(error))

    def _run(self, order: Run) -> None:
        self._order, self._warnings, self._measurements = order, {}, []
        self._ending, self._log_is_whole = None, True
        self._observations = Observations(self._tell)
        if item := self._items.get(order.key):
            self._logs.prepare(item)
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            return
        problem = (
            f"the rank did not collect {order.key}: "
            "its file must import there, and give its tests the same ids in every process"
        )
        self._end(Ended(Status.ERROR, problem, "\n".join(self._collection_errors)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        # With no next item every fixture is torn down, whatever its scope.
        with filters_for(item):
            reports = runtestprotocol(item, log=False, nextitem=None)
        item._report_sections.clear()
        # pytest keeps the last exception for a debugger, and with it the test's tensors.
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        for report in reports:
            if report.skipped and isinstance(report.longrepr, tuple):
                self._end(Ended(Status.SKIPPED, report.longrepr[2].removeprefix("Skipped: ")))
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if mark := item.get_closest_marker("fsdp_clause"):
            world: World = item.funcargs["fsdp_world"]  # type: ignore[attr-defined]
            world.rounds_weights = is_built_in(item)
            world.require(*mark.args[0].needs)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and call.excinfo:
            seen = self._observations.circumstances
            ending = endings.of_test(item, call.excinfo.value, call.when, seen)
            if self._post_mortem and ending.traceback:
                self._debugger.post_mortem(call.excinfo.tb)
            self._end(ending)
        elif report.failed:
            self._end(Ended(Status.FAILED, report.longreprtext))
        return report

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest" and len(self._warnings) < _MOST_WARNINGS:
            text = f"{warning_message.category.__name__}: {warning_message.message}"
            self._warnings[text, warning_message.filename, warning_message.lineno] = None

    def _end(self, ending: Ended) -> None:
        # The first ending stands, unless a teardown goes wrong after a mere skip.
        if not self._ending or (ending.traceback and not self._ending.for_all):
            self._ending = ending
            self._rank.channel.send(ending)

    def _tell(self, circumstances: list[Circumstance], capabilities: list[str]) -> None:
        if self._rank.order.rank == 0:
            self._rank.channel.send(Observed(circumstances, capabilities))

    def _cannot_run(self, reason: str) -> NoReturn:
        """Say so at once, since the library may catch the exception and raise its own."""
        self._end(endings.of_machine(NotRunHere(reason)))
        raise NotRunHere(reason)

    def _write_collective(self, collective: Collective) -> None:
        if self._ending:
            self._log_is_whole = False
        else:
            os.write(self._rank.files.collectives, encode(collective).encode() + b"\n")

    def world(self) -> Iterator[World]:
        order = self._rank.order
        assert dist.group.WORLD
        world = World(
            rank=order.rank,
            size=order.size,
            device=self._device.torch_device,
            group=dist.group.WORLD,
            adapter=self._adapter,
            seed=self._start.seed,
            side_group=self._side_group,
            measurements=self._measurements,
            observations=self._observations,
        )
        yield world
        if self._ending:
            self._unclosed = world  # Closing may be collective, and not all ranks may get here.
        else:
            world.close()

    def shared_directory(self) -> Path:
        if not (self._order and self._order.tmp_path):
            pytest.fail("on the ranks, take tmp_path as an argument", pytrace=False)
        return Path(self._order.tmp_path)

    def example(self) -> str:
        if not (self._order and self._order.example):
            pytest.fail("only a test under @searching has an fsdp_example", pytrace=False)
        return self._order.example


class _Fixtures:
    def __init__(self, session: RankSession) -> None:
        self._session = session

    @pytest.fixture
    def fsdp_world(self) -> Iterator[World]:
        yield from self._session.world()

    @pytest.fixture
    def tmp_path(self) -> Path:
        return self._session.shared_directory()

    @pytest.fixture
    def fsdp_example(self) -> str:
        return self._session.example()
