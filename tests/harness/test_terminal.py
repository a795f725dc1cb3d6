"""What a run prints: progress by area, few lines, and the verdict last."""

import re

import pytest

from fsdp_conformance.harness.report import baselines, summary
from support import SUITE, run_pytest, write

CLAUSES = """
    import warnings
    import pytest
    from fsdp_conformance.harness import Level, clause, world_size

    @clause("first.warns", Level.OPTIONAL)
    @pytest.mark.parametrize("n", range(3))
    def test_warns(fsdp_world, n):
        "It must warn."
        warnings.warn("the library's remark")

    @clause("second.fails", Level.OPTIONAL)
    @pytest.mark.parametrize("n", range(2))
    def test_fails(fsdp_world, n):
        "It must be true."
        assert n

    @clause("first.alone", Level.OPTIONAL)
    @world_size(1)
    def test_alone(fsdp_world):
        "It must pass."
"""
OWN = """
    import warnings

    def test_own(fsdp_world):
        warnings.warn("my own remark")
"""
CPU = ("--fsdp-impl=ddp", "--fsdp-device=cpu")


@pytest.mark.parametrize("workers", [0, 2])
def test_progress_is_by_area_and_the_verdict_is_last(tmp_path, workers):
    write(tmp_path, test_clauses=CLAUSES)
    output = run_pytest(tmp_path, *CPU, f"-n{workers}").output
    progress = r"\n1 rank +first 1 +\[ 16%\]\n2 ranks +first 3  second 2 \(1 failed\) +\[100%\]\n"
    assert re.search(progress, output), output
    assert "\nFAILED test_clauses.py::test_fails[0-w2]" in output
    assert "\nthe ranks gave 3 warnings from 1 place; -v shows them\n" in output
    assert "remark" not in output
    assert output.splitlines()[-1].startswith("verdict: not-conformant on cpu")


@pytest.mark.rare
def test_a_run_that_stops_early_shows_how_far_it_came(tmp_path):
    write(tmp_path, test_clauses=CLAUSES)
    output = run_pytest(tmp_path, *CPU, "-x").output
    assert re.search(r"first 3  second 1 \(1 failed\) +\[ 83%\]\n", output), output


@pytest.mark.rare
@pytest.mark.parametrize(("options", "shown"), [((), False), (("-v",), True)])
def test_your_own_tests_keep_pytests_progress_and_their_warnings(tmp_path, options, shown):
    write(tmp_path, test_clauses=CLAUSES, test_own=OWN)
    output = run_pytest(tmp_path, *CPU, *options).output
    assert re.search(r"\ntest_own.py( \.|::test_own\[w2\] PASSED)", output), output
    assert "my own remark" in output
    assert ("the library's remark" in output) == shown


def test_many_shims_are_counted_unless_verbose():
    report = baselines.read_shipped("torch-fsdp2")
    shims = report.implementation.shims
    brief, whole = (summary.remarks(report, brief) for brief in (True, False))
    assert f"shims and settings: the adapter has {len(shims)}; -v lists them" in brief
    assert f"shims and settings: {'; '.join(shims)}" in whole


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["torch", "torch-fsdp2"])
def test_a_first_run_is_short_and_names_each_silent_finding(tmp_path, impl):
    run = run_pytest(tmp_path, *SUITE, f"--fsdp-impl={impl}", "--fsdp-device=sim")
    assert (run.code, run.report["incomplete"]) == (0, []), run.output
    assert len(run.output.splitlines()) <= 120
    silent = [f for f in run.report["findings"] if f["effect"] in ("wrong-result", "lost-state")]
    assert [each["id"] for each in silent if each["title"] not in run.output] == []
    folded = re.findall(r"^  \w+ +(\d+) known: ", run.output, re.MULTILINE)
    assert len(silent) + sum(map(int, folded)) == len(run.report["findings"])
