"""Runs tests in rank processes, so that `sim` is never registered in pytest's own.

A test that takes the fixture `rank` runs on each of three ranks, whose default group is ready.
One that takes `sim` runs on the first rank only. Their parameters must be picklable.
"""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fsdp_conformance import simulator

WORLD_SIZE = 3
DEADLINE_SECONDS = 120


class Ranks:
    def __init__(self, library, folders):
        self.library = library
        self.folders = folders
        self.workers = []

    def start(self):
        store = self.folders.mktemp("ranks") / "store"
        script = Path(__file__).with_name("sim_rank_main.py")
        for rank in range(WORLD_SIZE):
            ours, theirs = multiprocessing.Pipe()
            arguments = [script, self.library, store, rank, WORLD_SIZE, theirs.fileno()]
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, *map(str, arguments)],
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
                )
            self.workers.append((process, ours))

    def stop(self):
        for process, connection in self.workers:
            process.kill()
            process.wait()
            connection.close()
        self.workers = []

    def run(self, function, arguments, count):
        if not self.workers:
            self.start()
        connections = [connection for _, connection in self.workers[:count]]
        for connection in connections:
            connection.send((function.__code__.co_filename, function.__name__, arguments))
        errors = [self.outcome(connection) for connection in connections]
        if any(errors):
            if count > 1 or self.workers[0][0].poll() is not None:
                self.stop()
            report = (f"rank {rank}: {error}" for rank, error in enumerate(errors) if error)
            pytest.fail("\n".join(report), pytrace=False)

    @staticmethod
    def outcome(connection):
        try:
            return connection.recv() if connection.poll(DEADLINE_SECONDS) else "hung"
        except (EOFError, ConnectionError):
            return "crashed"


@pytest.fixture(scope="session")
def sim_library():
    return simulator.build(print)


@pytest.fixture(scope="session")
def sim_ranks(sim_library, tmp_path_factory):
    ranks = Ranks(sim_library, tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.fixture
def rank(sim_ranks):
    """In the test, the rank's number."""
    return sim_ranks


@pytest.fixture
def sim(sim_ranks):
    """In the test, the device `sim:0`."""
    return sim_ranks


def pytest_pyfunc_call(pyfuncitem):
    code = pyfuncitem.function.__code__
    arguments = {name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]}
    for name, count in [("rank", WORLD_SIZE), ("sim", 1)]:
        if name in arguments:
            arguments[name].run(pyfuncitem.function, {**arguments, name: None}, count)
            return True
    return None
