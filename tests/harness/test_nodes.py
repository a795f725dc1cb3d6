"""Runs under two real torchrun agents."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from fsdp_conformance.harness.protocol.launch import divide
from support import SUITE, Run, environment, wait_for, write

TORCHRUN = Path(__file__).with_name("torchrun_on_loopback.py")
IMPL = "--fsdp-impl=tinyfsdp"

ACCIDENTS = """
    import ctypes, os, time
    import pytest, torch
    import torch.distributed as dist

    def total(world, length=1):
        value = torch.ones(length, device=world.device)
        dist.all_reduce(value, group=world.group)
        return value[0].item()

    def test_places(fsdp_world):
        assert fsdp_world.gather(os.environ["GROUP_RANK"]) == ["0", "1"]

    def test_raises(fsdp_world):
        print("said by rank", fsdp_world.rank)
        assert fsdp_world.rank == 0, "far away"
        total(fsdp_world)

    def test_crashes(fsdp_world):
        if fsdp_world.rank == 1:
            ctypes.string_at(0)
        total(fsdp_world)

    def test_differs(fsdp_world):
        total(fsdp_world, 1 + fsdp_world.rank)

    def test_waits_in_vain(fsdp_world):
        if fsdp_world.rank == 1:
            total(fsdp_world)

    def test_goes_on(fsdp_world):
        assert total(fsdp_world) == 2
"""

STAYS = """
    import os, pathlib, time
    import torch
    import torch.distributed as dist

    def test_before(fsdp_world):
        pass

    def test_during(fsdp_world):
        pathlib.Path(f"rank{fsdp_world.rank}.pid").write_text(str(os.getpid()))
        while True:
            dist.all_reduce(torch.ones(1, device=fsdp_world.device), group=fsdp_world.group)
            time.sleep(0.05)

    def test_after(fsdp_world):
        pass
"""


class Agents:
    def __init__(self, directory):
        self.directory = directory
        self.processes = []

    def start(self, *args, static=True, per_node=1, envs=({}, {})):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        for node, env in enumerate(envs):
            meeting = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--node-rank={node}"]
            if not static:
                meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
                meeting += [f"--rdzv-conf=is_host={1 - node}", "--local-addr=127.0.0.1"]
            command = [sys.executable, TORCHRUN, "--nnodes=2", f"--nproc-per-node={per_node}"]
            command += [*meeting, "-m", "pytest", "--fsdp-report=report.json", *args]
            with (self.directory / f"node{node}.log").open("w") as log:
                self.processes.append(
                    subprocess.Popen(
                        command, cwd=self.directory, env=environment(env), stdout=log, stderr=log
                    )
                )

    def log(self, node):
        return (self.directory / f"node{node}.log").read_text()

    def finish(self):
        codes = [each.wait(600) for each in self.processes]
        path = self.directory / "report.json"
        report = json.loads(path.read_text()) if path.exists() else None
        return Run(codes, self.log(0) + self.log(1), report)

    def rank(self, number):
        """The process of a rank of `STAYS`."""
        path = self.directory / f"rank{number}.pid"
        return int(wait_for(lambda: path.exists() and path.read_text(), 300))


@pytest.fixture
def agents(tmp_path):
    made = Agents(tmp_path)
    yield made
    for each in made.processes:
        each.kill()


def status_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ["Z", "0"]


def test_ranks_are_divided_in_runs():
    assert divide(4, 2) == [[0, 1], [2, 3]]
    assert divide(5, 2) == [[0, 1, 2], [3, 4]]
    assert divide(2, 3) == [[0], [1], []]


@pytest.mark.slow
def test_a_hybrid_of_two_by_two_spans_the_nodes(agents):
    clauses = "--fsdp-clause=hybrid.layout,hybrid.clip,hybrid.checkpoint,state.sharded_model_only"
    agents.start(*SUITE, "--fsdp-impl=torch-fsdp2", clauses, static=False, per_node=2)
    run = agents.finish()
    assert run.code == [0, 0], run.output
    assert (run.report["environment"]["nodes"], run.report["environment"]["world_sizes"]) == (
        2,
        [4],
    )
    passed = {case["clause"] for case in run.cases.values() if case["status"] == "passed"}
    assert passed == set(clauses.partition("=")[2].split(","))
    assert run.output.count("verdict: ") == 1


@pytest.mark.slow
def test_accidents_on_another_node_cost_one_case_each(agents, tmp_path):
    write(tmp_path, test_far=ACCIDENTS)
    agents.start(IMPL, "--fsdp-device=cpu")
    run = agents.finish()
    assert list(run.statuses.values()) == [
        "passed",
        "failed",
        "crashed",
        "failed",
        "hung",
        "passed",
    ]
    said = {name.partition("[")[0]: case["message"] for name, case in run.cases.items()}
    assert said["test_raises"].startswith("rank 1: AssertionError: far away")
    assert "said by rank 1" in agents.log(0)
    assert "rank 1 was killed by SIGSEGV" in said["test_crashes"]
    assert "in test_crashes" in said["test_crashes"]
    assert "rank 1: all_reduce of 2 × float32" in said["test_differs"]
    assert "rank 0 finished without a collective that rank 1 issued" in said["test_waits_in_vain"]
    assert "in test_waits_in_vain" in said["test_waits_in_vain"]
    assert all(run.code)


@pytest.mark.parametrize("how", ["agent-killed", pytest.param("silent", marks=pytest.mark.slow)])
def test_a_lost_node_ends_the_run_and_blames_no_library(agents, tmp_path, how):
    write(tmp_path, test_stays=STAYS)
    agents.start(IMPL, f"--fsdp-node-timeout={10 if how == 'silent' else 300}")
    ranks = [agents.rank(0), agents.rank(1)]
    agent = ranks[1]
    while (parent := int(status_of(agent)[1])) != agents.processes[1].pid:
        assert parent, "rank 1 does not descend from its node's torchrun"
        agent = parent
    if how == "agent-killed":
        agents.processes[1].kill()
    else:  # As when its machine loses power: its ranks' connections break, and it says nothing.
        os.kill(agent, signal.SIGKILL)
    run = agents.finish()
    assert run.code[0] != 0
    assert run.statuses == {"test_before[w2]": "passed", "test_during[w2]": "error"}
    assert run.report["verdict"] == "incomplete"
    cause = "no sign of life for 10 s" if how == "silent" else "its torchrun agent has ended"
    assert run.report["incomplete"][0].startswith(f"node 1 ({socket.gethostname()}) was lost: ")
    assert cause in run.report["incomplete"][0]
    wait_for(lambda: all(status_of(pid)[0] == "Z" for pid in (*ranks, agent)))


@pytest.mark.slow
def test_no_rank_outlives_the_first_nodes_agent(agents, tmp_path):
    write(tmp_path, test_stays=STAYS)
    agents.start(IMPL)
    ranks = [agents.rank(0), agents.rank(1)]
    agents.processes[0].kill()
    wait_for((tmp_path / "report.json").exists)
    run = agents.finish()
    assert run.code[1] != 0
    assert run.report["verdict"] == "incomplete"
    assert re.search("interrupted|was lost", run.report["incomplete"][0])
    assert all(case["status"] in ("passed", "error") for case in run.report["cases"])
    wait_for(lambda: all(status_of(pid)[0] == "Z" for pid in ranks))


@pytest.mark.slow
def test_nodes_with_different_libraries_are_refused(agents, tmp_path):
    adapter = """
        import os, tinyfsdp.adapter

        class Mine(tinyfsdp.adapter.TinyAdapter):
            version = os.environ["MY_VERSION"]
    """
    write(tmp_path, mine=adapter, test_stays=STAYS)
    agents.start("--fsdp-impl=mine.py:Mine", envs=[{"MY_VERSION": v} for v in ("1.0", "1.1")])
    run = agents.finish()
    assert all(run.code)
    assert run.report is None
    for node in (0, 1):
        assert "the nodes differ in the library: node 0" in agents.log(node)
        assert "has Mine 1.1" in agents.log(node)


@pytest.mark.slow
def test_a_node_that_never_starts_is_not_waited_for_long(agents, tmp_path):
    broken = "import os\nassert os.environ['GROUP_RANK'] == '0'"
    write(tmp_path, conftest=broken, test_stays=STAYS)
    agents.start(IMPL, "--fsdp-timeout=3", "--fsdp-node-timeout=2")
    assert all(agents.finish().code)
    assert "node 1 (not heard from) cannot start: it never started" in agents.log(0)


@pytest.mark.slow
def test_agents_that_show_the_same_devices_do_not_wait_for_each_other(agents, tmp_path):
    write(tmp_path, test_mine="def test(fsdp_world): pass")
    env = {"FSDP_CONFORMANCE_SIM_DEVICES": "2", "FSDP_CONFORMANCE_LEASES": str(tmp_path / "leases")}
    agents.start(IMPL, "--fsdp-device=sim", "--fsdp-world-size=2,4", envs=[env, env])
    run = agents.finish()
    assert run.statuses == {"test[w2]": "passed", "test[w4]": "not-run"}
    assert "show the same sim devices, and need 4 of the 2" in run.cases["test[w4]"]["message"]
