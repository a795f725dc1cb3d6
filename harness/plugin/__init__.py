"""The pytest plugin. Until an implementation is chosen it starts nothing and imports no torch."""

from __future__ import annotations

import os
import signal
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import pytest

from fsdp_conformance.harness.plugin import gate, suite_files
from fsdp_conformance.harness.plugin.collection import Collection, no_implementation
from fsdp_conformance.harness.plugin.options import add_options, read_settings
from fsdp_conformance.harness.protocol.launch import MARK
from fsdp_conformance.harness.protocol.processes import die_with_parent
from fsdp_conformance.harness.spec.combinations import parametrize

if TYPE_CHECKING:
    from fsdp_conformance.harness.plugin.session import Session

_SESSION: pytest.StashKey[Session] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    gate.set_earlier_files_aside(early_config, early_config.known_args_namespace)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    gate.set_earlier_files_aside(config, config.option)  # A conftest may have loaded this plugin.
    _join_torchrun(config)
    return gate.exit_code(config, (yield))


def _join_torchrun(config: pytest.Config) -> None:
    """One process on each node takes part, and only the first node's writes."""
    is_rank = config.pluginmanager.has_plugin("fsdp-worker")
    if os.environ.get(MARK) and not is_rank and (launch := read_settings(config).launch):
        if launch.nodes > 1 and config.getoption("numprocesses", None):
            raise pytest.UsageError("-n cannot be used across nodes; run without it")
        if launch.spare:
            raise SystemExit(0)
        die_with_parent(os.getppid(), signal.SIGTERM)
        if launch.node:
            config.option.xmlpath = None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fsdp_clause(clause): set by @clause")
    config.addinivalue_line("markers", "fsdp_world_size(*sizes, min=1): the test's world sizes")
    config.addinivalue_line("markers", "fsdp_pairwise(factors): set by @pairwise")
    config.addinivalue_line("markers", "fsdp_search(space, examples): set by @searching")
    if config.pluginmanager.has_plugin("fsdp-worker") or config.getoption("help"):
        return
    settings = read_settings(config)
    if settings.demanded and not settings.impl:
        raise pytest.UsageError(no_implementation("reports and verdicts"))
    collection = Collection(settings)
    config.pluginmanager.register(collection, "fsdp-collection")
    if settings.impl and settings.launch and settings.launch.node:
        from fsdp_conformance.harness.plugin.node_agent import NodeAgent

        config.pluginmanager.register(NodeAgent(_session(config), collection), "fsdp-node-agent")
    elif settings.impl:
        from fsdp_conformance.harness.plugin.recorder import Recorder
        from fsdp_conformance.harness.plugin.runner import Runner
        from fsdp_conformance.harness.plugin.xdist_workers import XdistWorkers

        config.pluginmanager.register(XdistWorkers(collection), "fsdp-xdist-workers")
        config.pluginmanager.register(Runner(config, _session(config), collection), "fsdp-runner")
        if not hasattr(config, "workerinput"):
            recorder = Recorder(config, _session(config), collection)
            config.pluginmanager.register(recorder, "fsdp-recorder")


def pytest_sessionstart(session: pytest.Session) -> None:
    plugins = session.config.pluginmanager
    if plugins.has_plugin("fsdp-recorder"):
        from fsdp_conformance.harness.plugin.progress import AreaProgress

        terminal, collection = map(plugins.getplugin, ("terminalreporter", "fsdp-collection"))
        if AreaProgress.suits(terminal, session.config):
            plugins.register(AreaProgress(terminal, collection), "fsdp-progress")


@pytest.hookimpl(wrapper=True)
def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> Generator[None, None, None]:
    yield
    gate.put_earlier_files_back(session.config, exitstatus)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if mark := metafunc.definition.get_closest_marker("fsdp_pairwise"):
        parametrize(metafunc, mark.kwargs, full=read_settings(metafunc.config).full_product)


def _session(config: pytest.Config) -> Session:
    from fsdp_conformance.harness.plugin.session import Session

    if _SESSION not in config.stash:
        config.stash[_SESSION] = Session(config, read_settings(config))
    return config.stash[_SESSION]


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """`-n auto` counts pools, not cores."""
    settings = read_settings(config)
    if not settings.impl or os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None
    cores = len(os.sched_getaffinity(0))
    return _session(config).hello.target.pools(max(settings.world_sizes), cores)


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return pytest.Dir.from_parent(parent, path=path) if suite_files.is_home(path) else None


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    in_suite = suite_files.is_home(collection_path.parent)
    return (in_suite and not suite_files.has_clauses(collection_path)) or None


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(
    file_path: Path, parent: pytest.Collector
) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
    found = yield
    if suite_files.is_home(file_path.parent):
        return [suite_files.SuiteModule.from_parent(parent, path=file_path)]
    return found


@pytest.fixture
def fsdp_world() -> NoReturn:
    """Run the test on every rank. Has `rank`, `size`, `device`, `group` and `adapter`."""
    # The ranks have a fixture of their own under this name.
    pytest.fail("take fsdp_world as an argument, so that the test is sent to the ranks", False)
