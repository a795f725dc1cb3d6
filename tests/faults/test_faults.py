"""Every clause fails, and for the right reason, when torch's FSDP is quietly broken."""

import os
import re
from pathlib import Path

import pytest
from planting import aims

from fsdp_conformance.harness.clauses import catalogue
from support import SUITE, run_pytest

HERE = Path(__file__).resolve().parent
FAULTY = (f"--fsdp-impl={HERE / 'faulty_torch.py'}:FaultyTorch", "--fsdp-device=sim")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One session, in which each fault meets the cases that it aims at."""
    path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    directory = tmp_path_factory.mktemp("faults")
    return run_pytest(directory, *SUITE, *FAULTY, "-p", "fault_plugin", env={"PYTHONPATH": path})


@pytest.mark.parametrize("aim", aims(), ids=lambda aim: f"{aim.clause}-{aim.fault}")
def test_fault_fails_its_clause(run, aim):
    (case,) = [
        case
        for name, case in run.cases.items()
        if case["clause"] == aim.clause and f"@{aim.fault}@" in name
    ]
    assert case["status"] == "failed", case["message"]
    summary = case["message"].partition("Traceback")[0]
    assert re.search(aim.message, summary, re.DOTALL), case["message"]


def test_every_clause_has_a_fault():
    assert {aim.clause for aim in aims()} == {clause.id for clause in catalogue()}


def test_a_fault_fails_only_the_cases_that_it_touches(tmp_path):
    fault = {"FSDP_FAULT": "offloaded_edits_are_always_kept"}
    run = run_pytest(tmp_path, *SUITE, *FAULTY, "--fsdp-clause=summon.discard", env=fault)
    assert (run.code, run.report["verdict"]) == (1, "not-conformant")
    assert set(run.statuses.values()) == {"passed", "failed"}
    for name, status in run.statuses.items():
        assert (status == "failed") == ("offload" in name), name
