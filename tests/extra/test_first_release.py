"""What was written against the first release, or by it, works today. It needs the history."""

import json

import pytest

import first_release
from fsdp_conformance.harness.report.deviation_files import load_deviations
from support import SUITE, command, run_pytest, write

SIM = (*SUITE, "--fsdp-device=sim")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return first_release.unpack(tmp_path_factory.mktemp("first"))


@pytest.fixture(scope="module")
def example(sources):
    """The variables under which `tinyfsdp` is that release's, with its adapter and deviations."""
    return first_release.install(sources / "examples/tinyfsdp", sources.with_name("example"))


@pytest.fixture(scope="module")
def then(sources, example, tmp_path_factory):
    """That release's own run on its example."""
    suite = first_release.install(sources, sources.with_name("suite"))
    both = {"PYTHONPATH": f"{suite['PYTHONPATH']}:{example['PYTHONPATH']}"}
    run = run_pytest(tmp_path_factory.mktemp("then"), *SIM, "--fsdp-impl=tinyfsdp", env=both)
    assert (run.report["suite_version"], run.report["verdict"]) == ("0.1.0", "conformant")
    return run


def test_its_example_has_the_same_result_under_its_specification(tmp_path, example, then):
    now = run_pytest(tmp_path, *SIM, "--fsdp-impl=tinyfsdp", "--fsdp-spec=0.1", env=example)
    assert (now.code, now.report["verdict"]) == (0, "conformant"), now.output
    assert now.statuses == then.statuses


def test_its_example_is_judged_by_todays_specification(tmp_path, example, then):
    now = run_pytest(tmp_path, *SIM, "--fsdp-impl=tinyfsdp", env=example)
    declared = [run.report["implementation"]["capabilities"] for run in (now, then)]
    assert sorted(declared[0]) == sorted(declared[1])
    assert set(now.statuses.values()) <= {"passed", "unsupported", "known-deviation", "failed"}
    changed = {name for name, old in then.statuses.items() if now.statuses.get(name, old) != old}
    assert changed == set()


def test_its_report_is_verified_shown_and_compared(tmp_path, then):
    (tmp_path / "old.json").write_text(json.dumps(then.report))
    for arguments, said in [
        (("verify", "--require-conformant", "old.json"), "all 1158 cases are there"),
        (("merge", "old.json", "-o", "merged.json"), "verdict: conformant"),
        (("compare", "--fail-on-regression", "old.json", "merged.json"), "no case differs"),
        (("results", "old.json"), "| conformant |"),
        (("html", "old.json", "-o", "page.html"), ""),
    ]:
        done = command(tmp_path, *arguments)
        assert (done.returncode, said in done.stdout) == (0, True), done.stdout + done.stderr
    assert "train.hidden_value" in (tmp_path / "page.html").read_text()


def test_its_deviation_files_load_whole(sources):
    files = [*(sources / "adapters").rglob("*.toml"), *sources.glob("examples/*/*/*.toml")]
    assert len(files) == 6
    for path in files:
        assert len(load_deviations(path)) == path.read_text().count("[[deviation]]")


@pytest.mark.parametrize(
    ("base", "file"),
    [
        ("torch_fsdp1 import TorchAdapter", "torch_fsdp1.toml"),
        ("torch_fsdp2 import Fsdp2Adapter", "torch_fsdp2/deviations.toml"),
    ],
)
def test_its_deviation_files_still_explain_each_failure(tmp_path, sources, base, file):
    """An entry may have become needless, where a check was corrected."""
    source = f"""
        from fsdp_conformance.adapters.{base} as Base

        class Mine(Base):
            deviations = None
    """
    write(tmp_path, mine=source)
    options = ("--fsdp-impl=mine.py:Mine", f"--fsdp-expect={sources / 'adapters' / file}")
    run = run_pytest(tmp_path, *SIM, *options, "--fsdp-spec=0.1")
    fine = ("passed", "unsupported", "known-deviation", "unexpected-pass")
    assert [name for name, status in run.statuses.items() if status not in fine] == []
    assert "known-deviation" in run.statuses.values()
    assert run.report["unmatched_deviations"] == []
