"""Each specification keeps its cases, its levels and its verdict."""

import hashlib
import json

from fsdp_conformance.harness.spec.clauses import catalogue
from support import SUITE, collected_cases, command, run_pytest


def test_0_1_has_the_cases_and_levels_of_its_release():
    lines = sorted(f"{n} {c.clause.level}" for n, c in collected_cases("--fsdp-spec=0.1").items())
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    assert (len(lines), digest[:16]) == (1158, "e824dcbc412fd709")
    assert len(catalogue("0.1")) == 264 < len(catalogue())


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
