"""Each specification keeps its cases, its levels and its verdict."""

import gzip
import hashlib
import json
import re
from pathlib import Path

import pytest

from fsdp_conformance.harness.spec.clauses import catalogue
from support import SUITE, collected_cases, command, run_pytest, write


def test_0_1_has_the_cases_and_levels_of_its_release():
    cases = collected_cases("--fsdp-spec=0.1", chosen=True)
    lines = sorted(f"{name} {case.clause.level}" for name, case in cases.items())
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    assert (len(lines), digest[:16]) == (1158, "e824dcbc412fd709")
    assert len(catalogue("0.1")) == 264 < len(catalogue())


@pytest.mark.slow
def test_a_report_is_judged_by_its_own_version(tmp_path):
    options = [*SUITE, "--fsdp-impl=torch", "--fsdp-clause=*.names_on_root,train.group_*,*.steps"]
    new = run_pytest(tmp_path, *options, "--fsdp-level=recommended")
    (tmp_path / "report.json").rename(tmp_path / "new.json")
    options[-1] = "--fsdp-clause=*.names_on_root"
    old = run_pytest(tmp_path, *options, "--fsdp-spec=0.1")
    assert (old.report["spec_version"], old.report["verdict"]) == ("0.1", "not-conformant")
    assert (new.report["spec_version"], new.report["verdict"]) == ("0.2", "incomplete")
    assert set(new.cases) - set(old.cases) == {"train.group_key_order[w2]"}
    assert (old.report["profiles"], len(old.report["findings"])) == ([], 1)
    assert "--fsdp-spec=0.1" in old.report["findings"][0]["command"]

    assert command(tmp_path, "merge", "report.json", "-o", "whole.json").returncode == 0
    merged = json.loads((tmp_path / "whole.json").read_text())
    assert "no part has 1154 of the cases" in merged["incomplete"][0]
    mixed = command(tmp_path, "merge", "report.json", "new.json", "-o", "whole.json")
    assert "differ in the specification" in mixed.stderr
    compared = command(tmp_path, "compare", "new.json", "report.json", "--fail-on-regression")
    assert compared.returncode == 0, compared.stdout


@pytest.mark.rare
@pytest.mark.parametrize(
    ("release", "cases", "later"),
    [
        pytest.param("0.2.0", 1160, "0.2.1", marks=pytest.mark.slow),
        pytest.param("0.2.1", 1725, "0.2.2", marks=pytest.mark.slow),
        ("0.2.2", 1866, "0.2.3"),
    ],
)
def test_a_report_needs_only_the_clauses_that_its_release_had(tmp_path, release, cases, later):
    stored = Path(__file__).with_name("stored") / f"release-{release}.json.gz"
    report = json.loads(gzip.decompress(stored.read_bytes()))
    (tmp_path / "old.json").write_text(json.dumps(report))
    (tmp_path / "new.json").write_text(json.dumps(report | {"suite_version": later}))

    old = command(tmp_path, "verify", "--require-conformant", "old.json")
    assert old.returncode == 0, old.stdout
    assert re.search(rf"all {cases} cases are there; release {release} had \d+ fewer", old.stdout)
    assert command(tmp_path, "html", "old.json", "-o", "page.html").returncode == 0
    assert "cases are missing" in command(tmp_path, "verify", "new.json").stdout


@pytest.mark.slow
def test_extended_clauses_run_only_when_asked_for(tmp_path):
    source = """
    from fsdp_conformance.harness import Level, clause
    from fsdp_conformance.suites._pretrained import package

    @clause("mine.quick", Level.OPTIONAL)
    def test_quick(fsdp_world):
        "It must pass."

    @clause("mine.slow", Level.OPTIONAL, extended=True)
    def test_slow(fsdp_world):
        "It must have its package."
        package("absent_package")
    """
    write(tmp_path, test_mine=source)
    (tmp_path / "known.toml").write_text('[[deviation]]\nclause = "mine.slow"\nreason = "x"')
    options = ("--fsdp-impl=ddp", "--fsdp-device=cpu", "--fsdp-expect=known.toml")

    plain = run_pytest(tmp_path, *options)
    assert plain.statuses == {"mine.quick[w2]": "passed"}
    assert plain.report["unmatched_deviations"] == []
    extended = run_pytest(tmp_path, *options, "--fsdp-extended")
    assert extended.report["environment"]["extended"]
    assert extended.statuses["mine.slow[w2]"] == "not-run"
    assert "needs absent_package" in extended.cases["mine.slow[w2]"]["message"]
    named = run_pytest(tmp_path, *options, "--fsdp-clause=mine.slow")
    assert (named.code, "needs --fsdp-extended" in named.output) == (4, True)


@pytest.mark.rare
@pytest.mark.parametrize(("devices", "sizes", "gaps"), [(4, "2", 0), (2, "2", 1), (4, "2,8", 1)])
def test_four_devices_are_enough_unless_more_ranks_are_asked_for(tmp_path, devices, sizes, gaps):
    options = ("--fsdp-impl=tinyfsdp", "--fsdp-clause=scale.ranks", f"--fsdp-world-size={sizes}")
    limit = {"FSDP_CONFORMANCE_SIM_DEVICES": str(devices)}
    run = run_pytest(tmp_path, *SUITE, "--fsdp-device=sim", *options, env=limit)
    assert run.statuses["scale.ranks[w8]"] == "not-run"
    assert sum(gap["kind"] == "undecided" for gap in run.report["gaps"]) == gaps
