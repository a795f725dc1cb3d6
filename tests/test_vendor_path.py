"""A vendor's first hour, outside the checkout: new-adapter, doctor, a first run, results."""

import json
import re
import shlex

import pytest

from support import ROOT, SUITE, command, run_pytest, write

TINY = """
    import tinyfsdp.adapter
    from fsdp_conformance.harness import Capability, ShardedModule

    class Plain(ShardedModule):
        def full_state(self):
            return {name: each.cpu() for name, each in self.module.state_dict().items()}

        def full_grads(self):
            return {name: each.grad.cpu() for name, each in self.module.named_parameters()}

    class DoesNothing(tinyfsdp.adapter.TinyAdapter):
        def shard(self, recipe):
            return Plain(recipe.model().to(recipe.device), recipe)

    class BuildsTwice(tinyfsdp.adapter.TinyAdapter):
        def shard(self, recipe):
            sharded = super().shard(recipe)
            sharded.names = list(recipe.model().state_dict())
            return sharded

    class Summed(tinyfsdp.adapter.TinySharded):
        def backward(self, loss):
            super().backward(loss * self.recipe.group.size())

    class Forgets(tinyfsdp.adapter.TinyAdapter):
        def shard(self, recipe):
            return Summed(recipe)

    class Boasts(tinyfsdp.adapter.TinyAdapter):
        capabilities = {Capability.NO_SYNC, Capability.SUMMON}
        wording = {}

        def shard(self, recipe):
            return tinyfsdp.adapter.TinySharded(recipe)
"""


def test_the_starting_adapter_is_short_and_says_what_to_write(tmp_path):
    made = command(tmp_path, "new-adapter", "my-lib")
    file = tmp_path / "my_lib_adapter.py"
    assert len(file.read_text().splitlines()) <= 60
    suggested = shlex.split(re.search(r"fsdp-conformance (doctor .*)", made.stdout)[1])
    done = command(tmp_path, *suggested)
    assert done.returncode == 1
    assert re.search(r"ok +all-reduce.*FAIL shard.*write make_unit.*fix: ", done.stdout, re.DOTALL)

    file.write_text("mine")
    again = command(tmp_path, "new-adapter", "my-lib")
    assert (again.returncode, file.read_text()) == (4, "mine")
    assert "exists" in again.stderr


def test_a_name_cannot_become_code(tmp_path):
    assert command(tmp_path, "new-adapter", 'x"; import os #').returncode == 2
    assert not list(tmp_path.iterdir())


def test_the_doctor_passes_the_example_by_its_entry_point(tmp_path):
    done = command(tmp_path, "doctor", "--fsdp-impl=tinyfsdp")
    assert done.returncode == 0, done.stdout
    assert re.search(r"ok +step and zero_grad.*Next: fsdp-conformance run", done.stdout, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--fsdp-impl=tiny.py:Forgets", r"ok +forward.*FAIL backward.*exactly 2× the reference"),
        ("--fsdp-impl=tiny.py:Boasts", r"FAIL .*no_sync\(\)"),
        ("--fsdp-impl=tiny.py:DoesNothing", r"FAIL shard: no collective ran"),
        ("--fsdp-impl=tiny.py:BuildsTwice", r"FAIL shard: .*BuildsTwice calls recipe.model\(\) 2"),
        ("--fsdp-device=nonesuch", r"FAIL ranks: .*finds no 'nonesuch' device"),
    ],
)
def test_the_doctor_names_what_is_wrong(tmp_path, option, said):
    write(tmp_path, tiny=TINY)
    done = command(tmp_path, "doctor", option)
    assert done.returncode == 1
    assert re.search(said, done.stdout, re.DOTALL), done.stdout


@pytest.mark.rare
def test_without_a_compiler_the_doctor_says_what_to_install(tmp_path):
    env = {"CXX": "no-such-compiler", "FSDP_CONFORMANCE_CACHE": str(tmp_path)}
    done = command(tmp_path, "doctor", env=env)
    assert re.search(r"note compiler.*Install g\+\+.*note ranks: 2 on cpu", done.stdout, re.DOTALL)


@pytest.mark.parametrize("options", [(), ("-n2",)], ids=["alone", "xdist"])
@pytest.mark.slow
def test_the_summary_points_at_the_first_basic_failure(tmp_path, options):
    write(tmp_path, tiny=TINY)
    clauses = "--fsdp-clause=accumulate.sums,train.gradient_mean,train.steps"
    impl = "--fsdp-impl=tiny.py:Forgets"
    run = run_pytest(tmp_path, *SUITE, impl, clauses, *options, env={"CI": "true"})
    assert list(run.statuses.values()) == ["failed"] * 14
    assert re.search(r"start here: train.gradient_mean\[single-w2\].*\n.*exactly 2×", run.output)
    assert run.output.count("To run this case alone") == 1
    assert re.search(r"^FAILED \S*single-w2\] - .*exactly 2×", run.output, re.MULTILINE)
    assert "13 more cases fail" in run.output
    assert "14 failed" in run.output


@pytest.mark.rare
def test_a_missing_library_gets_its_install_command(tmp_path):
    write(tmp_path, fairscale="raise ModuleNotFoundError(\"No module named 'fairscale'\")")
    run = run_pytest(tmp_path, *SUITE, "--fsdp-impl=fairscale", env={"PYTHONPATH": str(tmp_path)})
    assert run.code == 4
    assert "-m pip install fairscale==0.4.13" in run.output


def test_the_results_page_counts_cases_and_keeps_names_as_text(tmp_path):
    report = json.loads((ROOT / "tests/harness/stored/report-1.json").read_text())
    report["implementation"]["name"] = "a|b <i>[c](d)\n# e"
    case = report["cases"][0] | {"clause": "clip.x", "level": "core"}
    statuses = ["passed", "passed", "known-deviation", "unsupported", "not-run"]
    report["cases"] = [case | {"id": f"clip.x[{i}]", "status": s} for i, s in enumerate(statuses)]
    (tmp_path / "a.json").write_text(json.dumps(report))
    page = command(tmp_path, "results", "a.json").stdout
    assert "| clip | 2/3, 1 not run |" in page
    assert not re.search(r"a\|b|<i>|\[c\]|^# e", page, re.MULTILINE)
