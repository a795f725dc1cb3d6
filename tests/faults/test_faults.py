"""Every clause fails, and for the right reason, when a library is quietly broken."""

import fnmatch
import functools
import re
import subprocess
import sys

import pytest
from planting import aims, faults, link_of
from sessions import CLASSES, HERE, aimed_case, run_aimed, run_unchecked, run_with

from fsdp_conformance.harness.adapter.loading import load_adapter
from fsdp_conformance.harness.clauses import catalogue
from fsdp_conformance.harness.report.deviations import load_deviations
from support import environment


@pytest.fixture(scope="module")
def once(tmp_path_factory):
    """Runs each kind of session once for each adapter."""
    return functools.cache(lambda run, impl: run(tmp_path_factory.mktemp("faults"), impl))


@pytest.mark.parametrize("aim", aims(), ids=lambda aim: f"{aim.clause}-{aim.fault}")
def test_fault_fails_its_clause(once, aim):
    case = aimed_case(once(run_aimed, aim.impl), aim)
    assert case["status"] == "failed", case["message"]
    summary = case["message"].partition("Traceback")[0]
    assert re.search(aim.message, summary, re.DOTALL), case["message"]


@pytest.mark.parametrize(("impl", "fault"), [(i, name) for i in CLASSES for name in faults(i)])
def test_fault_is_quiet(once, impl, fault):
    case = once(run_unchecked, impl).cases[f"test_trains[{fault}-w2]"]
    assert case["status"] == "passed", case["message"]


def test_no_two_faults_share_a_name():
    assert [aim.fault for aim in aims() if faults()[aim.fault] is not aim.plant] == []


def test_half_of_the_faults_are_modelled_on_real_ones():
    linked = [name for name, plant in faults().items() if link_of(plant)]
    assert len(linked) >= len(faults()) / 2


def test_every_clause_has_a_fault():
    """A real fault will do: known deviations are strict, so their clauses are seen to fail."""
    entries = [each for impl in CLASSES for each in load_deviations(load_adapter(impl).deviations)]
    globs = [glob.partition("[")[0] for entry in entries for glob in (*entry.clause, *entry.case)]
    clauses = {clause.id for clause in catalogue()}
    planted = {aim.clause for aim in aims()}
    real = {clause for glob in globs for clause in fnmatch.filter(clauses, glob)}
    assert planted | real == clauses


def test_a_fault_fails_only_the_cases_that_it_touches(tmp_path):
    fault = "offloaded_edits_are_always_kept"
    run = run_with(tmp_path, "torch", fault, "--fsdp-clause=summon.discard")
    assert (run.code, run.report["verdict"]) == (1, "not-conformant")
    assert set(run.statuses.values()) == {"passed", "failed"}
    for name, status in run.statuses.items():
        assert (status == "failed") == ("offload" in name), name


def test_the_matrix_shows_a_fault_that_no_clause_catches():
    arguments = ["--all-clauses=the_sum_is_rounded", "--fsdp-clause=comm.full"]
    done = subprocess.run(
        [sys.executable, HERE / "matrix.py", *arguments],
        env=environment(),
        text=True,
        capture_output=True,
    )
    assert done.returncode == 1
    assert re.search(r"torch: the_sum_is_rounded.*\n +NOT CAUGHT", done.stdout), done.stderr
    assert re.search(r"\nall +1 +0 ", done.stdout)
