"""DDP shards nothing and computes correctly, so it must fail exactly the clauses about sharding."""

import pytest

from support import SUITE, run_pytest

SHARDING = {
    "wrap.parameters_divided",
    "wrap.gradients_divided",
    "wrap.optimizer_state_divided",
    "wrap.memory_divided",
    "wrap.freed_after_use",
    "memory.at_rest",
    "memory.peaks",
    "memory.frozen_layers",
    "memory.releases_original",
    "memory.accumulation",
    "memory.no_sync",
    "memory.checkpointing",
    "memory.saving_grows",
    "memory.below_ddp",
    "comm.full",
    "comm.frozen",
    "comm.checkpointing",
}


@pytest.mark.slow
def test_ddp_fails_the_sharding_clauses_and_no_others(tmp_path):
    run = run_pytest(tmp_path, *SUITE, "--fsdp-impl=ddp", "--fsdp-device=sim")
    assert (run.code, run.report["verdict"]) == (1, "not-conformant")
    assert run.report["incomplete"] == []
    for case in run.cases.values():
        if case["clause"] in SHARDING:
            assert case["status"] in ("failed", "unsupported"), case
        elif case["level"] == "core":
            assert case["status"] == "passed", case
        else:
            assert case["status"] in ("passed", "unsupported"), case
    assert {case["clause"] for case in run.cases.values() if case["status"] == "failed"} == SHARDING
