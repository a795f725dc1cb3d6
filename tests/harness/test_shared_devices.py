"""One device for all ranks, with `sim` in the part of the only GPU."""

import json
import re

import pytest

from support import SUITE, command, run_pytest, write

TINY, SIM = "--fsdp-impl=tinyfsdp", "--fsdp-device=sim"


@pytest.mark.rare
def test_ranks_share_one_device_only_when_asked(tmp_path):
    env = {"FSDP_CONFORMANCE_SIM_DEVICES": "1", "FSDP_CONFORMANCE_LEASES": str(tmp_path / "leases")}
    clauses = "memory.peaks,stream.evaluation,hybrid.layout,device.id_beats_current"
    options = (*SUITE, SIM, "--fsdp-impl=torch", f"--fsdp-clause={clauses}")
    alone = run_pytest(tmp_path, *options, env=env)
    assert set(alone.statuses.values()) == {"not-run"}
    assert "--fsdp-share-devices lets ranks share one" in alone.cases["memory.peaks[w2]"]["message"]
    assert alone.report["environment"]["shared_devices"] == ""

    run = run_pytest(tmp_path, *options, "--fsdp-share-devices", "--fsdp-html=page.html", env=env)
    for name, status in run.statuses.items():
        assert status == ("not-run" if name.startswith("device") else "passed"), run.output
    how = run.report["environment"]["shared_devices"]
    assert re.search("share 1 sim device.*NCCL_HOSTID", how)
    assert f"fsdp: shared devices: {how}" in run.output
    assert re.search("verdict: .*shared by ranks", run.output)
    assert how in (tmp_path / "page.html").read_text()


ONE_GPU = """
import dataclasses, os
from fsdp_conformance.harness.devices.base import Inventory
from fsdp_conformance.harness.worker import choosing, hardware

def survey(asked):
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return choosing.Machine(backends=["gloo", "nccl"])
    return choosing.Machine("cuda", Inventory(["cuda-a"], "H100", "nccl"), ["gloo", "nccl"])

def choose(*args, plain=choosing.choose, **kwargs):
    chosen = plain(*args, **kwargs)
    library = hardware.build_simulator(print)
    on_sim = dataclasses.replace(chosen, device="sim", backend="simccl", library=library)
    return on_sim if chosen.device == "cuda" else chosen

hardware.survey, choosing.choose = survey, choose
"""


@pytest.fixture
def one_gpu(tmp_path):
    """An environment in which torch seems to find one GPU, and `sim` then plays it."""
    (site := tmp_path / "site").mkdir()
    write(site, sitecustomize=ONE_GPU)
    variables = {"CUDA_VISIBLE_DEVICES": "0", "FSDP_CONFORMANCE_LEASES": str(tmp_path / "leases")}
    return {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1", **variables}


@pytest.mark.rare
@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_gpu_that_is_not_used_is_hidden_from_the_first_import_on(tmp_path, one_gpu, device):
    library = """
    import os
    from tinyfsdp.adapter import TinyAdapter

    class Looks(TinyAdapter):
        visible = os.environ["CUDA_VISIBLE_DEVICES"]
    """
    test = "def test(fsdp_world): assert fsdp_world.adapter.visible == ''"
    write(tmp_path, looks=library, test_hidden=test)
    options = ("-q", "--fsdp-impl=looks.py:Looks", f"--fsdp-device={device}")
    run = run_pytest(tmp_path, *options, env=one_gpu)
    assert list(run.statuses.values()) == ["passed"], run.output
    assert ("--fsdp-share-devices would run all ranks" in run.output) == (device == "auto")


@pytest.mark.slow
def test_the_doctor_tries_sharing_beside_one_gpu(tmp_path, one_gpu):
    done = command(tmp_path, "doctor", env=one_gpu)
    assert done.returncode == 0, done.stdout
    assert "ok   sharing: 2 ranks run here over NCCL with --fsdp-share-devices" in done.stdout
    assert "gloo" not in done.stdout


@pytest.mark.slow
def test_the_first_look_shares_a_single_gpu(tmp_path, one_gpu):
    done = command(tmp_path, "first-look", "--time=14m", env=one_gpu)
    assert done.returncode == 0, done.stdout
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("first-look/*.json")]
    assert len(reports) == 6
    assert all(report["environment"]["shared_devices"] for report in reports)
