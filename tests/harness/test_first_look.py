"""The first look at new hardware, and the jobs that run on it."""

import configparser
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fsdp_conformance.harness.cli.first_look import SAMPLES
from fsdp_conformance.harness.spec.clauses import AREAS
from support import ROOT, command, environment, wait_for


def test_the_first_look_samples_every_area():
    assert {each.partition(".")[0] for sample in SAMPLES.values() for each in sample} == set(AREAS)


@pytest.mark.slow
def test_a_first_look_that_is_cut_off_keeps_what_it_has(tmp_path):
    program = [Path(sys.executable).with_name("fsdp-conformance"), "first-look", "--output=out"]
    log = tmp_path / "out/device-torch.log"
    with subprocess.Popen(program, cwd=tmp_path, env=environment()) as process:
        try:
            wait_for(lambda: log.exists() and "PASSED" in log.read_text(), seconds=400)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 2
    summary = (tmp_path / "out/summary.txt").read_text()
    assert re.match(r"doctor: exit code 0.*\ndevice-torch: cut off .* on sim .*passed", summary)
    assert "rest-torch-fsdp2: not started" in summary
    report = json.loads((tmp_path / "out/device-torch.json").read_text())
    assert "the run was interrupted" in report["incomplete"]

    again = command(tmp_path, "first-look", "--output=out")
    assert (again.returncode, "is not empty" in again.stderr) == (4, True)


def test_the_gpu_jobs_are_pinned_and_wait_for_no_absent_runner():
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini")
    deps = tox["testenv:gpu"].get("deps", tox["testenv"]["deps"])
    assert re.search(r"torch==.*hypothesis~=", deps, re.S)
    ours = (ROOT / ".github/workflows/ci.yml").read_text()
    vendors = (ROOT / "examples/vendor-workflow.yml").read_text()
    assert all("vars.HAS_GPU_RUNNER == 'true'" in each for each in (ours, vendors))
    assert re.search(r"SUITE: (\S+)", vendors)[1].startswith(("./", "git+"))
