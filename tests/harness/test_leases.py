"""Workers and separate runs share a machine's devices without overlap or deadlock."""

import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fsdp_conformance.harness.controller import leases
from fsdp_conformance.harness.controller.leases import Lease
from support import finish, run_pytest, start_pytest, wait_for, write

GPUS = [f"gpu-{index}" for index in range(8)]


@pytest.fixture(autouse=True)
def _private_leases(tmp_path, monkeypatch):
    monkeypatch.setenv("FSDP_CONFORMANCE_LEASES", str(tmp_path / "leases"))


def take(devices, count):
    return Lease(devices, count, waiting=lambda: None)


def test_a_large_claim_waits_its_turn_and_is_not_overtaken(monkeypatch):
    pairs = [take(GPUS, 2) for _ in range(4)]
    assert sorted(index for pair in pairs for index in pair.indices) == list(range(8))
    monkeypatch.setattr(leases, "TURN_SECONDS", 0)
    assert not pairs[0].should_give_way()
    with ThreadPoolExecutor() as threads:
        large = threads.submit(take, GPUS, 4)
        wait_for(pairs[0].should_give_way)
        small = threads.submit(take, GPUS, 2)
        pairs[0].close()
        with pytest.raises(TimeoutError):
            small.result(0.3)
        pairs[2].close()
        assert large.result(30).indices == [0, 1, 4, 5]
        large.result().close()
        assert small.result(30).indices == [0, 1]


def test_leases_follow_the_device_and_not_its_index():
    assert take(["gpu-3", "gpu-4"], 1).indices == [0]
    assert take(["gpu-3", "gpu-9"], 1).indices == [1]


def test_a_lease_of_devices_with_one_name_does_not_wait_for_itself():
    assert Lease(["gpu-0", "gpu-0"], 2, waiting=lambda: pytest.fail("it waits")).indices == [0, 1]


def test_a_killed_holder_frees_its_lease():
    hold = f"from {leases.__name__} import Lease; Lease({GPUS}, 8, print); print(flush=1); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], **pipes) as holder:
        holder.stdout.readline()
        assert Lease(GPUS, 8, waiting=holder.kill).indices == list(range(8))
        assert holder.wait(30) == -9


USES = """
import json, os, time
import pytest
from fsdp_conformance.harness import world_size

def use(world):
    start = time.time()
    time.sleep(0.3)
    with open(os.environ["USES"], "a") as uses:
        print(json.dumps([world.device.index, start, time.time()]), file=uses)

@pytest.mark.parametrize("n", range(8))
def test_pair(fsdp_world, n):
    use(fsdp_world)

@world_size(4)
@pytest.mark.parametrize("n", range(2))
def test_four(fsdp_world, n):
    use(fsdp_world)

@world_size(5)
def test_five(fsdp_world):
    use(fsdp_world)
"""


@pytest.mark.slow
def test_workers_and_runs_never_share_a_device(tmp_path):
    env = {"FSDP_CONFORMANCE_SIM_DEVICES": "4", "USES": str(tmp_path / "uses")}
    options = ("--fsdp-impl=torch", "--fsdp-device=sim")
    for name in "ab":
        (tmp_path / name).mkdir()
        write(tmp_path / name, test_uses=USES)
    other = start_pytest(tmp_path / "b", *options, env=env)
    spread = run_pytest(tmp_path / "a", *options, "-n", "auto", env=env)
    assert "2 workers" in spread.output
    for run in (spread, finish(other, tmp_path / "b")):
        assert sorted(run.statuses.values()) == ["not-run"] + ["passed"] * 10, run.output
    uses = sorted(map(json.loads, (tmp_path / "uses").read_text().splitlines()))
    assert {device for device, _, _ in uses} == {0, 1, 2, 3}
    for (device, _, end), (next_device, start, _) in itertools.pairwise(uses):
        assert device != next_device or end <= start
