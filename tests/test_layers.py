"""What the interface has for libraries that lie over FSDP, or own their loop."""

import re

import pytest
import torch

from fsdp_conformance.harness import adam
from fsdp_conformance.harness.adapter.loading import AdapterError, load_adapter
from fsdp_conformance.harness.protocol.target import TargetError
from fsdp_conformance.harness.worker.choosing import Machine, choose
from fsdp_conformance.suites._checks import assert_dtype
from fsdp_conformance.suites._stepping import StepProbe
from support import SUITE, command, run_pytest, write

OVER_FSDP2 = """
from torch.distributed.fsdp import fully_shard

from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2BasedAdapter, Fsdp2Sharded

MODELS = []

class Mine(Fsdp2BasedAdapter):
    cpu_backend = True

    def reset_library(self):
        MODELS.clear()

    def shard(self, recipe):
        MODELS.append(model := recipe.model())
        for path in [*recipe.unit_paths(), ""]:
            fully_shard(model.get_submodule(path))
        return Fsdp2Sharded(model, recipe)
"""
ON_THE_HOST = """
import torch

def test_reduces_on_the_host(fsdp_world):
    torch.distributed.all_reduce(total := torch.ones(1))
    assert total == 2
"""


def test_a_library_over_fsdp2_needs_only_its_own_call(tmp_path):
    write(tmp_path, mine=OVER_FSDP2, test_host=ON_THE_HOST)
    chosen = "gradient_mean or test_memory_divided or test_below_limit or on_the_host"
    run = run_pytest(
        *(tmp_path, *SUITE, "test_host.py", "--fsdp-impl=mine.py:Mine", "--fsdp-device=sim"),
        *("-k", f"{chosen} or (test_forward_before_step and not options)"),
        "--fsdp-baseline=torch-fsdp2",
    )

    assert (run.code, run.statuses["test_reduces_on_the_host[w2]"]) == (0, "passed"), run.output
    assert run.report["environment"]["cpu_backend"]
    found = {(each["underlying"], each["inherited"]) for each in run.report["findings"]}
    assert found == {("torch-fsdp2", True)}
    assert "left memory allocated" not in run.output


@pytest.mark.slow
def test_a_backend_for_the_cpu_lets_fsdp2_clip_offloaded_gradients(tmp_path):
    options = [*SUITE, "--fsdp-impl=torch-fsdp2", "--fsdp-device=sim", "--fsdp-clause=clip.*"]
    run = run_pytest(tmp_path, *options, "-k", "offload", "--fsdp-backend=cpu:gloo, sim:simccl")

    assert "passed" in run.statuses.values()
    assert (run.code, [name for name, case in run.cases.items() if case["refused"]]) == (0, [])


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        *(("cuda:nccl", "such as cuda:nccl,cpu:gloo"), ("sim:simccl,cpu:mpi", "such as")),
        *(("cpu:gloo,cpu:gloo", "such as"), ("cuda:simccl,cpu:gloo", "names cuda")),
        ("cuda:nccl,cpu:gloo", "cannot run on sim"),
    ],
)
def test_a_pair_of_backends_must_suit_the_device(backend, message):
    with pytest.raises(TargetError, match=message):
        choose("sim", backend, Machine(), lambda: "")


def test_a_trainer_is_judged_by_whole_loops_and_not_blamed_for_the_rest(tmp_path):
    write(
        tmp_path,
        lazy="""
            from lightning.pytorch.plugins import FSDPPrecision

            from fsdp_conformance.adapters.lightning import TrainerAdapter

            FSDPPrecision.convert_module = lambda self, module: module

            class LeavesFp32(TrainerAdapter):
                pass
        """,
    )
    clauses = "--fsdp-clause=train.gradient_mean,loop.true_precision,loop.resume"
    options = ("--fsdp-impl=lazy.py:LeavesFp32", "--fsdp-device=sim", "--fsdp-no-confirm")
    run = run_pytest(tmp_path, *SUITE, *options, clauses)

    assert {(case["clause"], case["status"]) for case in run.cases.values()} == {
        ("train.gradient_mean", "not-run"),
        ("loop.true_precision", "failed"),
        ("loop.resume", "passed"),
    }
    assert "is torch.float32, not torch.bfloat16" in run.report["findings"][0]["title"]
    assert "could not be asked of a library that owns its loop" in run.report["incomplete"][-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [["--fsdp-impl=lightning-trainer"], ["--fsdp-impl=accelerate", "--fsdp-option=fsdp_version=1"]],
)
def test_the_doctor_tries_a_loop_and_passes_settings_on(tmp_path, arguments):
    done = command(tmp_path, "doctor", "--fsdp-device=sim", *arguments)
    assert done.returncode == 0, done.stdout
    assert "fit" in done.stdout
    assert arguments[-1] in done.stdout.splitlines()[-1]


@pytest.mark.slow
def test_the_doctor_notices_a_model_that_is_kept(tmp_path):
    write(tmp_path, mine=OVER_FSDP2.replace("MODELS.clear()", "pass"))
    done = command(tmp_path, "doctor", "--fsdp-device=sim", "--fsdp-impl=mine.py:Mine")
    assert done.returncode == 0, done.stdout
    assert re.search(r"note release: \d+ bytes stay.*reset_library", done.stdout, re.DOTALL)


def test_a_loop_adapter_must_declare_its_loop(tmp_path):
    write(
        tmp_path,
        silent="""
            from fsdp_conformance.harness import LoopAdapter

            class Silent(LoopAdapter):
                def fit(self, recipe, loop):
                    return {}
        """,
    )
    with pytest.raises(AdapterError, match=r"must include Capability\.FIT"):
        load_adapter(f"{tmp_path}/silent.py:Silent")


@pytest.mark.rare
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--fsdp-impl=torch-fsdp2", "--fsdp-option=reshard_after_forward=true"], "passed"),
        (["--fsdp-impl=older.py:Older"], "known-deviation"),
    ],
)
def test_fsdp2s_deviations_follow_its_setting_or_else_the_default(tmp_path, arguments, status):
    write(
        tmp_path,
        older="""
            from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Adapter

            class Older(Fsdp2Adapter):
                settings = "of its own"
        """,
    )
    chosen = ("--fsdp-device=sim", "--fsdp-clause=train.forward_before_step")
    run = run_pytest(tmp_path, *SUITE, *arguments, *chosen)
    assert (run.code, set(run.statuses.values())) == (0, {status}), run.output


def test_one_narrow_moment_among_wide_ones_is_seen():
    probe = StepProbe(adam)
    weights = [torch.ones(2, dtype=each, requires_grad=True) for each in (torch.float, torch.half)]
    optimizer = probe(weights)
    sum(each.sum() for each in weights).backward()
    optimizer.step()

    with pytest.raises(AssertionError, match=r"tensor 1 has torch\.float16"):
        assert_dtype(probe.take_elementwise(), torch.float32, "what the optimizer steps")
