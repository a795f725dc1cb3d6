"""A vendor's own plugins, filters and limits never change a result."""

import json
import re
import resource

import pytest

from support import SUITE, command, finish, run_pytest, start_pytest, write

DDP = ("--fsdp-impl=ddp", "--fsdp-device=cpu")

TIMEOUTS = """
import signal, time
import pytest
from hypothesis import strategies
from fsdp_conformance.harness import Space, searching

def test_starts_the_ranks(fsdp_world):
    pass

@pytest.mark.timeout(1)
@pytest.mark.parametrize("mark", ["plain", pytest.param("xfail", marks=pytest.mark.xfail)])
def test_slow(fsdp_world, mark):
    signal.alarm(0)  # The mark starts a timer on the ranks too.
    time.sleep(2)
    raise ValueError("of the slow case")

def test_next(fsdp_world):
    time.sleep(2)

class Digits(Space):
    def examples(self, conditions):
        return strategies.sampled_from("123")

@pytest.mark.timeout(2)
@searching(Digits(), examples=3)
def test_searches(fsdp_world, fsdp_example):
    signal.alarm(0)
    time.sleep(3)

def test_last(fsdp_world):
    pass
"""


@pytest.mark.rare
def test_a_plugins_timeout_costs_one_case(tmp_path):
    write(tmp_path, test_timeouts=TIMEOUTS)
    run = run_pytest(tmp_path, *DDP)
    assert [*run.statuses.values()] == ["passed", "error", "error", "passed", "error", "passed"]
    for case in run.cases.values():
        cause = case["message"].partition("\n")[0]
        assert case["status"] == "passed" or re.search("pytest's own process.*Timeout", cause)
    assert "3 failed" in run.output


INTERRUPTS = """
import pytest
from fsdp_conformance.harness.controller.fork_server import ForkServer
from fsdp_conformance.harness.controller.rank_set import RankSet

# In each case but the last, one wait for an answer is cut short.
WAITS = {
    "collect": (ForkServer, "_answer"),
    "fork": (ForkServer, "_answer"),
    "start": (RankSet, "listen"),
    "stop": (RankSet, "listen"),
}

def pytest_runtest_call(item):
    if item.config.pluginmanager.has_plugin("fsdp-worker") or "last" in item.name:
        return
    owner, name = WAITS[item.callspec.id]
    wait, close = getattr(owner, name), RankSet.close

    def interrupt(*args):
        setattr(owner, name, wait)
        raise RuntimeError("an accident")

    def closing(ranks):
        RankSet.close, RankSet.listen = close, interrupt
        close(ranks)

    setattr(*((RankSet, "close", closing) if "stop" in item.name else (owner, name, interrupt)))
"""


@pytest.mark.rare
def test_an_accident_at_any_stage_leaves_no_answer_for_the_next_case(tmp_path):
    tests = """
    import os, pytest

    @pytest.mark.parametrize("stage", ["collect", "fork", "start", "stop", "last"])
    def test(fsdp_world, stage):
        assert fsdp_world.gather(fsdp_world.rank) == [0, 1]
        if stage == "last" and fsdp_world.rank:
            os._exit(7)  # It is told of this rank only if each has its own process id.
    """
    write(tmp_path, conftest=INTERRUPTS, test_stages=tests)
    run = run_pytest(tmp_path, *DDP, "--fsdp-isolate", "--fsdp-timeout=10")
    assert [*run.statuses.values()] == ["error"] * 4 + ["crashed"], run.output
    assert run.cases["test[last-w2]"]["message"].startswith("rank 1 exited with code 7")


@pytest.mark.rare
def test_too_few_open_files_accuse_no_library(tmp_path):
    tests = """
    import os, pytest
    from fsdp_conformance.harness import world_size

    @world_size(2)
    def test_groups(fsdp_world):
        for _ in range(40):
            fsdp_world.subgroup([[0, 1]])

    @world_size(8)
    @pytest.mark.parametrize("n", "ab")
    def test_many(fsdp_world, n):
        pass

    @world_size(2)
    def test_few(fsdp_world):
        pass
    """
    last = """
    import pytest

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(items):
        yield
        items.sort(key=lambda item: "few" in item.name)
    """
    write(tmp_path, test_limit=tests, conftest=last)

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))

    run = finish(start_pytest(tmp_path, *DDP, "--fsdp-timeout=20", preexec_fn=limit), tmp_path)
    assert [*run.statuses.values()] == ["error"] * 3 + ["passed"], run.output
    assert sum("`ulimit -n`" in case["message"] for case in run.cases.values()) == 3


WARNS = """
import warnings
from tinyfsdp.adapter import TinyAdapter

warnings.warn("on import", DeprecationWarning)

class Warns(TinyAdapter):
    def shard(self, recipe):
        warnings.warn("in shard", FutureWarning)
        return super().shard(recipe)
"""
OWN = """
import warnings
import pytest
from fsdp_conformance.harness import Level, clause

def check_own(fsdp_world):
    warnings.warn("mine", FutureWarning)

@clause("train.mine", Level.RECOMMENDED)
@pytest.mark.filterwarnings("error:mine")
def check_marked(fsdp_world):
    "It must not warn."
    warnings.warn("mine", FutureWarning)
"""
STRICT = """
[pytest]
filterwarnings = error
python_files = check_*.py
python_functions = check_*
addopts = --assert=plain --doctest-modules
"""


@pytest.mark.rare
def test_clauses_ignore_the_vendors_ini_file_and_own_tests_keep_it(tmp_path):
    write(tmp_path, warns=WARNS, check_own=OWN)
    (tmp_path / "pytest.ini").write_text(STRICT)
    chosen = "train.gradient_mean or generated or check_own"
    options = ("--fsdp-impl=warns.py:Warns", "-W", "error", "-vk", chosen, "--fsdp-html=page.html")
    run = run_pytest(tmp_path, *SUITE, "check_own.py", *options, env={"PYTHONWARNINGS": "error"})
    statuses = run.statuses
    assert (statuses.pop("check_own[w2]"), statuses.pop("train.mine[w2]")) == ("failed", "failed")
    assert set(statuses.values()) == {"passed"}, run.output
    assert {name.partition(".")[0] for name in statuses} == {"train", "generated"}
    assert "FutureWarning: in shard" in run.output


@pytest.mark.rare
def test_python_without_assertions_is_refused(tmp_path):
    options = (*SUITE, *DDP, "--assert=plain", "--fsdp-clause=wrap.memory_divided")
    run = run_pytest(tmp_path, *options, env={"PYTHONOPTIMIZE": "1"})
    assert (run.code, run.report) == (4, None)
    assert "unset PYTHONOPTIMIZE" in run.output


@pytest.mark.parametrize("more", [("-n1",), ("-p", "fsdp_conformance.harness.plugin")])
@pytest.mark.slow
def test_the_commands_work_without_autoload(tmp_path, more):
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = (*DDP, "--fsdp-clause=train.gradient_mean", "--fsdp-report=r.json", *more)
    done = command(tmp_path, "run", *options, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    if "-n1" in more:
        assert "cases are missing" in command(tmp_path, "verify", "r.json", env=env).stdout
    else:
        done = command(tmp_path, "doctor", *DDP, env=env | {"PYTHONWARNINGS": "error"})
        assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "r.json").read_text())["cases"]


@pytest.mark.rare
def test_the_case_of_a_killed_xdist_worker_is_an_error(tmp_path):
    tests = """
    from fsdp_conformance.harness import Level, clause

    @clause("train.mine", Level.CORE)
    def test_lost(fsdp_world):
        "It must work."

    def test_never_reached(fsdp_world):
        pass
    """
    kills = "import os\ndef pytest_runtest_setup(): os.kill(os.getpid(), 9)"
    write(tmp_path, test_lost=tests, conftest=kills)
    run = run_pytest(tmp_path, *DDP, "-n1", "--max-worker-restart=0")
    assert (run.code, run.statuses) == (1, {"train.mine[w2]": "error"})
    assert run.cases["train.mine[w2]"]["message"].startswith("the xdist worker")
    assert "the run stopped before 1 of its cases" in run.report["incomplete"]
