"""Every clause fails, and for the right reason, when a library is quietly broken."""

import functools
import re
import subprocess
import sys

import pytest
from planting import aims, faults
from sessions import CLASSES, HERE, aimed_case, run_aimed, run_unchecked, run_with

from fsdp_conformance.harness.adapter.loading import load_adapter
from fsdp_conformance.harness.adapter.settings import texts_of
from fsdp_conformance.harness.report.deviation_files import load_deviations
from fsdp_conformance.harness.spec.clauses import catalogue
from support import SUITE, environment, run_pytest, write

MENDED = {"hybrid.changing_parameters"}
"""Clauses whose planted fault first mends the library's own."""


def marks(impl):
    """Trainers are slow to start and to run."""
    return [pytest.mark.slow] * (impl in {"accelerate", "lightning"})


@pytest.fixture(scope="module")
def once(tmp_path_factory):
    """Runs each kind of session once for each adapter."""
    return functools.cache(lambda run, impl: run(tmp_path_factory.mktemp("faults"), impl))


@pytest.mark.parametrize(
    "aim",
    [pytest.param(aim, id=f"{aim.clause}-{aim.fault}", marks=marks(aim.impl)) for aim in aims()],
)
def test_fault_fails_its_clause(once, aim):
    case = aimed_case(once(run_aimed, aim.impl), aim)
    assert case["status"] == "failed", case["message"]
    summary = case["message"].partition("Traceback")[0]
    assert re.search(aim.message, summary, re.DOTALL), case["message"]


@pytest.mark.slow
@pytest.mark.parametrize(("impl", "fault"), [(i, name) for i in CLASSES for name in faults(i)])
def test_fault_is_quiet(once, impl, fault):
    case = once(run_unchecked, impl).cases[f"test_trains[{fault}-w2]"]
    assert case["status"] == "passed", case["message"]


def test_no_two_faults_share_a_name():
    assert [aim.fault for aim in aims() if faults()[aim.fault] is not aim.plant] == []


def test_every_clause_has_a_fault():
    assert {aim.clause for aim in aims()} == {each.id for each in catalogue() if not each.extended}


@pytest.mark.parametrize("impl", [pytest.param(each, marks=marks(each)) for each in CLASSES])
def test_no_fault_takes_credit_for_a_known_deviation(once, impl):
    adapter = load_adapter(impl)
    entries = load_deviations(adapter.deviations)
    setting = (adapter.version, "sim", texts_of(adapter.settings))
    entries = [each for each in entries if each.holds_for([impl], *setting)]
    borrowed = set()
    for aim in (each for each in aims() if each.impl == impl):
        case = aimed_case(once(run_aimed, impl), aim)
        name = case["id"].replace(f"@{aim.fault}@-", "")
        covering = [each for each in entries if each.covers(name, aim.clause, case["world_size"])]
        summary = case["message"].partition("Traceback")[0]
        if any(each.explains(case["status"], summary) for each in covering):
            borrowed.add(aim.clause)
    assert borrowed <= MENDED


@pytest.mark.slow
def test_a_fault_fails_only_the_cases_that_it_touches(tmp_path):
    fault = "offloaded_edits_are_always_kept"
    run = run_with(tmp_path, "torch", fault, "--fsdp-clause=summon.discard")
    assert (run.code, run.report["verdict"]) == (1, "not-conformant")
    assert set(run.statuses.values()) == {"passed", "failed"}
    for name, status in run.statuses.items():
        assert (status == "failed") == ("offload" in name), name


@pytest.mark.slow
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


@pytest.mark.slow
def test_fsdp2_passes_the_mended_clauses_when_it_reduces_unused_parameters(tmp_path):
    write(
        tmp_path,
        mended="""
            from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Adapter

            class Mended(Fsdp2Adapter):
                deviations = None

                def shard(self, recipe):
                    sharded = super().shard(recipe)
                    sharded.module.set_reduce_scatter_unused_params(True)
                    return sharded
        """,
    )
    clauses = f"--fsdp-clause={','.join(MENDED)}"
    run = run_pytest(tmp_path, *SUITE, "--fsdp-impl=mended.py:Mended", clauses)
    assert set(run.statuses.values()) == {"passed"}, run.output
