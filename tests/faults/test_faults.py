"""Every clause fails, and for the right reason, when torch's FSDP is quietly broken."""

import fnmatch
import functools
import os
import re
from pathlib import Path

import pytest
from planting import aims

from fsdp_conformance.harness.adapter.loading import load_adapter
from fsdp_conformance.harness.clauses import catalogue
from fsdp_conformance.harness.report.deviations import load_deviations
from support import SUITE, run_pytest

HERE = Path(__file__).resolve().parent
CLASSES = {
    "torch": "FaultyTorch",
    "torch-orig-params": "FaultyOrigParams",
    "torch-fsdp2": "FaultyFsdp2",
    "tinyfsdp": "FaultyTiny",
}


def faulty(impl):
    return f"--fsdp-impl={HERE / 'faulty_torch.py'}:{CLASSES[impl]}", "--fsdp-device=sim"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One session for each adapter, in which each fault meets the cases that it aims at."""
    path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])

    @functools.cache
    def run(impl):
        env = {"PYTHONPATH": path, "FSDP_FAULT_IMPL": impl}
        directory = tmp_path_factory.mktemp("faults")
        return run_pytest(directory, *SUITE, *faulty(impl), "-p", "fault_plugin", env=env)

    return run


@pytest.mark.parametrize("aim", aims(), ids=lambda aim: f"{aim.clause}-{aim.fault}")
def test_fault_fails_its_clause(runs, aim):
    (case,) = [
        case
        for name, case in runs(aim.impl).cases.items()
        if case["clause"] == aim.clause and f"@{aim.fault}@" in name
    ]
    assert case["status"] == "failed", case["message"]
    summary = case["message"].partition("Traceback")[0]
    assert re.search(aim.message, summary, re.DOTALL), case["message"]


def test_every_clause_has_a_fault():
    """A real fault will do: known deviations are strict, so their clauses are seen to fail."""
    entries = [each for impl in CLASSES for each in load_deviations(load_adapter(impl).deviations)]
    globs = [glob.partition("[")[0] for entry in entries for glob in (*entry.clause, *entry.case)]
    clauses = {clause.id for clause in catalogue()}
    planted = {aim.clause for aim in aims()}
    real = {clause for glob in globs for clause in fnmatch.filter(clauses, glob)}
    assert planted | real == clauses


def test_a_fault_fails_only_the_cases_that_it_touches(tmp_path):
    fault = {"FSDP_FAULT": "offloaded_edits_are_always_kept"}
    run = run_pytest(tmp_path, *SUITE, *faulty("torch"), "--fsdp-clause=summon.discard", env=fault)
    assert (run.code, run.report["verdict"]) == (1, "not-conformant")
    assert set(run.statuses.values()) == {"passed", "failed"}
    for name, status in run.statuses.items():
        assert (status == "failed") == ("offload" in name), name
