"""A few cases on each library of a third party. Their whole runs are environments of tox."""

import pytest

from fsdp_conformance.harness.report import baselines
from support import SUITE, run_pytest

CLAUSES = "train.gradient_mean,wrap.memory_divided,state.into_plain_model,loop.weights"
OPTIONS = {"accelerate-fsdp1": ["--fsdp-impl=accelerate", "--fsdp-option=fsdp_version=1"]}


@pytest.mark.parametrize(
    "name",
    [
        *("fairscale", "deepspeed", "megatron", "simplefsdp"),
        *("accelerate", "accelerate-fsdp1", "lightning", "lightning-trainer"),
    ],
)
def test_a_sample_ends_as_in_the_shipped_report(tmp_path, name):
    options = OPTIONS.get(name, [f"--fsdp-impl={name}"])
    run = run_pytest(tmp_path, *SUITE, *options, "--fsdp-device=sim", f"--fsdp-clause={CLAUSES}")
    assert run.code == 0, run.output
    shipped = {case.id: case.status for case in baselines.read_shipped(name).cases}
    # A report from before a clause came does not have its cases.
    assert run.statuses == {case: shipped.get(case, "unsupported") for case in run.statuses}
    assert "passed" in run.statuses.values()
