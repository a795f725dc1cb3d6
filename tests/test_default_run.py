"""The cases that only the full product has can still be asked for, and no report misses them."""

import gzip
import json
from collections import defaultdict
from pathlib import Path

import pytest

from fsdp_conformance.harness.cli import main
from fsdp_conformance.harness.spec.default_run import full_product_only
from support import SUITE, collected_cases, run_pytest, write

LEFT_OUT = full_product_only()
ONE = min(name for name in LEFT_OUT if name.startswith("summon.discard["))
BEFORE = Path(__file__).parent / "harness/stored/release-0.2.3.json.gz"

BROKEN = """
    from fsdp_conformance.adapters.torch_fsdp1 import TorchAdapter

    class Broken(TorchAdapter):
        def shard(self, recipe):
            raise ValueError
"""


def values_by_clause(cases):
    found = defaultdict(set)
    for case in cases.values():
        parameters = case.callspec.params if hasattr(case.test, "callspec") else {}
        found[case.clause.id] |= {(name, repr(value)) for name, value in parameters.items()}
    return found


def test_a_default_run_keeps_each_value_of_each_clause_and_all_of_the_core():
    every, default = collected_cases(), collected_cases(chosen=True)
    assert every.keys() - default.keys() == LEFT_OUT != set()
    assert values_by_clause(default) == values_by_clause(every)
    assert [name for name in LEFT_OUT if every[name].clause.level == "core"] == []


@pytest.mark.parametrize("option", ["--fsdp-full-product", f"--fsdp-clause={ONE}", f"-k{ONE}"])
def test_a_case_that_is_left_out_can_be_asked_for(option):
    assert ONE in collected_cases(option, chosen=True)


def test_a_filter_brings_none_back():
    assert LEFT_OUT.isdisjoint(collected_cases("-k", "not compile", chosen=True))


@pytest.mark.rare
def test_one_that_has_failed_is_among_the_last_failed(tmp_path):
    write(tmp_path, broken=BROKEN)
    options = (*SUITE, "--fsdp-impl=broken.py:Broken", f"--rootdir={tmp_path}", "--fsdp-no-confirm")
    assert run_pytest(tmp_path, *options, f"--fsdp-clause={ONE}").statuses == {ONE: "failed"}
    assert run_pytest(tmp_path, *options, "--lf").statuses == {ONE: "failed"}


def test_it_can_be_run_by_its_node_id(tmp_path):
    case = collected_cases()[ONE]
    node = f"{case.path}::{case.name}"
    run = run_pytest(tmp_path, node, "--fsdp-impl=torch", "--fsdp-device=sim")
    assert run.statuses == {ONE: "passed"}


@pytest.mark.rare
def test_a_deviation_for_it_is_not_called_unmatched(tmp_path):
    (tmp_path / "known.toml").write_text(f'[[deviation]]\ncase = "{ONE}"\nreason = "x"')
    options = ("--fsdp-impl=tinyfsdp", "--fsdp-expect=known.toml", "--fsdp-clause=summon.discard")
    run = run_pytest(tmp_path, *SUITE, *options)
    assert (run.code, run.report["unmatched_deviations"]) == (0, [])
    assert ONE not in run.cases
    count = sum(name.startswith("summon.discard[") for name in LEFT_OUT)
    assert f"\n{count} redundant cases did not run" in run.output


def test_only_reports_since_the_choice_may_lack_them(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    old = json.loads(gzip.decompress(BEFORE.read_bytes()))
    cut = old | {"cases": [case for case in old["cases"] if case["id"] != ONE]}
    new = cut | {"suite_version": "0.2.4"}
    full = new | {"environment": new["environment"] | {"full_product": True}}
    for name, report in {"old": old, "cut": cut, "new": new, "full": full}.items():
        Path(name).write_text(json.dumps(report))

    assert main(["verify", "old"]) == 0
    for name, misses in {"cut": True, "new": False, "full": True}.items():
        capfd.readouterr()
        assert main(["compare", "--fail-on-regression", "old", name]) == misses
        said = capfd.readouterr().out
        assert (f"{ONE}: passed → absent" in said) == misses != ("no case differs" in said)
    assert main(["verify", "cut"]) == 1
    assert f"1 case is missing: {ONE}" in capfd.readouterr().out
