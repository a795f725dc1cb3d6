"""Bad input gets one clear message and pytest's usage exit code, before any case runs."""

import os
import shutil
import subprocess
import sys

import pytest

from fsdp_conformance.harness.adapter.loading import AdapterError, load_adapter
from support import ROOT, SUITE, run_pytest, write

TORCH = "--fsdp-impl=torch"


@pytest.mark.rare
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--fsdp-impl=tourch"], "unknown implementation 'tourch'. Known ones: "),
        (["--fsdp-impl=broken.py:A"], "failed to import: ModuleNotFoundError: No module named"),
        (["--fsdp-impl=aborts.py:A"], "was killed by SIGABRT"),
        ([], "need a library: pass --fsdp-impl"),
        ([TORCH, "--fsdp-world-size=0"], "--fsdp-world-size: expected a whole number from 1"),
        ([TORCH, "--fsdp-world-size=2,two"], "got 'two'"),
        ([TORCH, "--fsdp-world-size=,"], "--fsdp-world-size is empty"),
        ([TORCH, "--fsdp-timeout=nan"], "--fsdp-timeout: expected seconds"),
        ([TORCH, "--fsdp-device=cuda"], "torch finds no CUDA GPU"),
        ([TORCH, "--fsdp-clause=sync.*,sumon.*"], "matches no clause. Did you mean 'summon.*'?"),
        ([TORCH, "--fsdp-clause=sumon.*", "-n2"], "'sumon.*' matches no clause"),
        ([TORCH, "--fsdp-report=broken.py/r.json"], "--fsdp-report: cannot write"),
        ([TORCH, "--fsdp-expect=broken.py"], "broken.py:1: not valid TOML"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_usage_errors(tmp_path, args, message):
    write(tmp_path, broken="import no_such_library", aborts="import os; os.abort()")
    run = run_pytest(tmp_path, *SUITE, *args, env={"CUDA_VISIBLE_DEVICES": ""})
    assert run.code == pytest.ExitCode.USAGE_ERROR, run.output
    assert run.output.count(message) == 1, run.output
    assert "Traceback" not in run.output
    assert run.report is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class B(Adapter): pass", "has no class 'A'"),
        ("class A: pass", "not a subclass of fsdp_conformance.harness.Adapter"),
        ("class A(Adapter): pass", r"A lacks the required method shard\(\)"),
        ("class A(Adapter:", "failed to import: SyntaxError"),
        ("class A(Adapter):\n shard = print\n def __init__(self): 1 / 0", "ZeroDivisionError"),
        ("class A(Adapter):\n shard = print\n capabilities = {'fly'}", "unknown capability 'fly'"),
        ("class A(Adapter):\n shard = print\n capabilities = {'wrap'}", r"lacks the method wrap\("),
        (
            "class S(ShardedModule):\n full_state = print\nclass A(Adapter):\n shard = print",
            r"S lacks the required method full_grads\(\)",
        ),
    ],
)
def test_incomplete_adapters(tmp_path, monkeypatch, source, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / f"{tmp_path.name}.py"
    path.write_text(f"from fsdp_conformance.harness import Adapter, ShardedModule\n{source}\n")
    with pytest.raises(AdapterError, match=message):
        load_adapter(f"{path}:A")


@pytest.mark.slow
def test_a_library_that_copies_torch_needs_a_few_lines(tmp_path):
    write(
        tmp_path,
        mylib="""
        from torch.distributed import fsdp

        class FullyShardedDataParallel(fsdp.FullyShardedDataParallel):
            pass
        """,
        my_adapter="""
        import mylib
        from fsdp_conformance.adapters.torch_like import TorchLikeAdapter

        class MyAdapter(TorchLikeAdapter):
            name = "mylib"
            api = mylib
        """,
    )
    for impl in ("my_adapter.py:MyAdapter", "my_adapter:MyAdapter"):
        run = run_pytest(tmp_path, *SUITE, f"--fsdp-impl={impl}", "--fsdp-clause=sync.*")
        assert run.code == 0, run.output
        assert run.report["implementation"]["name"] == "mylib"
        assert "passed" in run.statuses.values()
        assert {case["clause"].split(".")[0] for case in run.cases.values()} == {"sync"}
        assert run.report["verdict"] == "incomplete"
        assert run.report["incomplete"] == ["the run was filtered"]


@pytest.mark.slow
def test_without_a_compiler_auto_falls_back_to_cpu(tmp_path):
    env = {"CXX": "no-such-compiler", "FSDP_CONFORMANCE_CACHE": str(tmp_path / "cache")}
    env["CUDA_VISIBLE_DEVICES"] = ""
    run = run_pytest(tmp_path, *SUITE, TORCH, "--fsdp-clause=device.*,rewrap.*", env=env)
    assert run.code == 0, run.output
    assert "device cpu" in run.output
    assert "g++" in run.output
    assert {"passed", "not-run"} <= set(run.statuses.values())
    assert any("could not run on this hardware" in each for each in run.report["incomplete"])


def test_installed_but_unused_the_plugin_imports_no_torch(tmp_path):
    write(tmp_path, test_plain="import sys\ndef test_it(): assert 'torch' not in sys.modules")
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "fsdp" not in done.stdout


@pytest.mark.rare
def test_a_checkout_that_is_not_the_installed_suite_is_refused(tmp_path):
    shutil.copytree(ROOT / "suites", tmp_path / "suites")
    run = run_pytest(tmp_path, "suites", "--fsdp-impl=ddp", "--fsdp-device=cpu")
    assert run.code == 4, run.output
    assert "suites is not the installed suite" in run.output
