"""DDP shards nothing and computes correctly, so it must fail the clauses about sharding, and only
two cases besides."""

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
    "memory.lora",
    "comm.full",
    "comm.frozen",
    "comm.checkpointing",
}
UNLIKE_A_PLAIN_MODULE = {
    "call.container_classes[size-plain-w2]",  # The search for unused parameters rebuilds results.
    "call.other_derivatives[forward-mode-w2]",  # The results pass a function without a `jvp`.
}


def test_ddp_fails_the_sharding_clauses_and_two_known_cases(tmp_path):
    run = run_pytest(tmp_path, *SUITE, "--fsdp-impl=ddp", "--fsdp-device=sim")
    assert (run.code, run.report["verdict"]) == (1, "not-conformant")
    assert run.report["incomplete"] == []
    assert {run.statuses[name] for name in UNLIKE_A_PLAIN_MODULE} == {"failed"}
    cases = [case for name, case in run.cases.items() if name not in UNLIKE_A_PLAIN_MODULE]
    for case in cases:
        if case["clause"] in SHARDING:
            assert case["status"] in ("failed", "unsupported"), case
        elif case["level"] == "core":
            assert case["status"] == "passed", case
        else:
            assert case["status"] in ("passed", "unsupported"), case
    assert {case["clause"] for case in cases if case["status"] == "failed"} == SHARDING
