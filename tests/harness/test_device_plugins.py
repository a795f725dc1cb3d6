"""A vendor adds an accelerator from outside the package. The simulator plays its hardware."""

import pytest

from support import SUITE, command, run_pytest, write

ACME = """
from pathlib import Path

import torch

from fsdp_conformance import simulator
from fsdp_conformance.harness import Device, GenericDevice, Granularity, Inventory

if not hasattr(torch, "sim"):  # As a vendor's package registers its device with torch.
    simulator.install(simulator.build(print), 2)

class Acme(GenericDevice):
    type = "sim"

    def inventory(self):
        return Inventory(["acme-a", "acme-b"], "Acme 9000", simulator.BACKEND)

    def granularity(self):
        return Granularity(256)

    def delay(self, cycles):
        Path("delayed").touch()

class Coarse(Acme):
    def granularity(self):
        return Granularity(2 << 20)

    def can_fork(self):
        return False

class Absent(Acme):
    def inventory(self):
        return Inventory()

class Broken(Acme):
    def inventory(self):
        raise OSError("no driver")

class Partial(Device):
    def __init__(self, index):
        self.torch_device = torch.device("sim", index)
"""
TINY = "--fsdp-impl=tinyfsdp"


@pytest.fixture
def install(tmp_path):
    """Lays the package out as pip would, and gives the environment that finds it."""

    def with_entry_point(line):
        (info := tmp_path / "site/acme-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[fsdp_conformance.devices]\n{line}\n")
        write(info.parent, acme=ACME)
        return {"PYTHONPATH": str(info.parent), "FSDP_CONFORMANCE_LEASES": str(tmp_path / "leases")}

    return with_entry_point


def test_auto_finds_a_plugin_and_the_clauses_go_through_it(tmp_path, install):
    clauses = "train.gradient_mean,memory.peaks,wrap.subgroup,stream.evaluation"
    env = install("acme = acme:Acme")
    run = run_pytest(tmp_path, *SUITE, TINY, f"--fsdp-clause={clauses}", env=env)
    where = run.report["environment"]
    assert (where["device"], where["hardware"], where["backend"]) == ("acme", "Acme 9000", "simccl")
    assert "device plug-in: acme:Acme" in run.output
    for name, case in run.cases.items():
        if name.startswith("stream."):  # Its delays do nothing, and it has no checker.
            assert (case["status"], "planted race" in case["message"]) == ("not-run", True)
        elif case["world_size"] > 2:
            assert "acme devices, and this machine shows 2" in case["message"]
        else:
            assert case["status"] == "passed", case
    assert (tmp_path / "delayed").exists()


@pytest.mark.rare
def test_a_plugin_cannot_loosen_a_bound_and_may_forbid_warm_forks(tmp_path, install):
    clauses = "--fsdp-clause=wrap.memory_divided,memory.peaks,train.gradient_mean"
    env = install("acme = acme:Coarse")
    run = run_pytest(tmp_path, *SUITE, "--fsdp-impl=ddp", "--fsdp-device=acme", clauses, env=env)
    for name, status in run.statuses.items():
        assert status == ("passed" if name.startswith("train.") else "not-run"), run.output
    assert "could hide a copy of the shards" in run.cases["memory.peaks[w2]"]["message"]
    assert "ranks will start slowly" in run.output


@pytest.mark.rare
@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("acme = acme:Absent", "finds no 'acme' device"),
        ("acme = acme:Broken", "acme:Broken failed to list its devices: OSError: no driver"),
        ("acme = acme:Partial", "acme:Partial lacks is_accelerator, is_simulated, inventory"),
        ("acme = nowhere:Acme", "nowhere:Acme failed to load: ModuleNotFoundError"),
    ],
)
def test_a_plugin_that_cannot_work_is_named(tmp_path, install, line, said):
    write(tmp_path, test_one="def test(fsdp_world): pass")
    run = run_pytest(tmp_path, TINY, "--fsdp-device=acme", env=install(line))
    assert (run.code, said in run.output) == (4, True), run.output


@pytest.mark.rare
def test_a_plugin_is_left_alone_unless_it_may_be_meant(tmp_path, install):
    write(tmp_path, test_one="def test(fsdp_world): pass")
    env = install("acme = nowhere:Acme")
    assert run_pytest(tmp_path, TINY, "--fsdp-device=cpu", env=env).code == 0
    done = command(tmp_path, "doctor", env=env)
    assert (done.returncode, "FAIL devices: the device plug-in" in done.stdout) == (1, True)


@pytest.mark.rare
@pytest.mark.parametrize("device", ["auto", pytest.param("acme", marks=pytest.mark.slow)])
def test_explain_measures_on_a_real_device(tmp_path, install, device):
    write(tmp_path, mine="import torch\nbuild = lambda: (torch.nn.Linear(8, 8), torch.ones(2, 8))")
    arguments = ("mine:build", TINY, f"--fsdp-device={device}", "--no-advice")
    run = command(tmp_path, "explain", *arguments, env=install("acme = acme:Acme"))
    assert run.returncode == 0, run.stderr
    assert "on 2 ranks of acme" in run.stdout
