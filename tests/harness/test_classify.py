"""The one function that gives a case its status."""

import pytest

from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.plugin.classify import Expectation, Xfail, classify
from fsdp_conformance.harness.protocol.messages.ranks import Done
from fsdp_conformance.harness.report.deviations import Deviation
from fsdp_conformance.harness.spec.clauses import Level
from fsdp_conformance.harness.spec.effects import Effect
from fsdp_conformance.harness.spec.status import Status
from support import run_pytest, write

KNOWN = [Deviation(place="known.toml:1", reason="why", clause=("a.*",), message="wrong|refused")]
MARK, STRICT, NAMED = Xfail("", False, True), Xfail("", True, True), Xfail("", False, False)


@pytest.mark.parametrize(
    ("seen", "summary", "expected", "status"),
    [
        ("unsupported", "", {"level": Level.OPTIONAL}, "unsupported"),
        ("unsupported", "", {"level": Level.CORE}, "failed"),
        ("unsupported", "", {"level": Level.CORE, "deviations": KNOWN}, "known-deviation"),
        ("hung", "wrong", {"deviations": KNOWN}, "known-deviation"),
        ("failed", "other", {"deviations": KNOWN}, "failed"),
        ("error", "wrong", {"deviations": KNOWN, "xfail": MARK}, "error"),
        ("not-run", "wrong", {"deviations": KNOWN}, "not-run"),
        ("passed", "", {"deviations": KNOWN, "xfail": MARK}, "unexpected-pass"),
        ("crashed", "", {"xfail": MARK}, "known-deviation"),
        ("crashed", "", {"xfail": NAMED}, "crashed"),
        ("failed", "", {"xfail": MARK, "runxfail": True}, "failed"),
        ("passed", "", {"xfail": MARK}, "passed"),
        ("passed", "", {"xfail": STRICT}, "unexpected-pass"),
    ],
)
def test_status(seen, summary, expected, status):
    assert classify(Outcome(Status(seen), summary), Expectation(2, **expected)).status == status


@pytest.mark.parametrize(
    ("seen", "effect"),
    [
        (Outcome(Status.CRASHED), "crash"),
        (Outcome(Status.HUNG), "hang"),
        (Outcome(Status.FAILED), "exception"),
        (Outcome(Status.FAILED, effect=Effect.EXCEPTION, memory_fault=True), "crash"),
        (Outcome(Status.FAILED, effect=Effect.WASTE), "waste"),
        (Outcome(Status.ERROR, effect=Effect.EXCEPTION), None),
    ],
)
def test_every_fault_has_an_effect_and_nothing_else_has(seen, effect):
    assert classify(seen, Expectation(2)).effect == effect


def test_ranks_that_disagree_on_a_snapshot_fail():
    done = {rank: Done([], [("test.py", 1, str(rank), True)], [], True) for rank in range(2)}
    assert classify(Outcome(Status.PASSED, done=done), Expectation(2)).status == "failed"


def test_pytest_follows_the_status_whatever_a_mark_says(tmp_path):
    source = """
    import pytest
    from fsdp_conformance.harness import precondition

    @pytest.mark.xfail
    def test_error(fsdp_world):
        precondition(False, "it held")

    @pytest.mark.xfail(reason="the mark's reason")
    def test_fault(fsdp_world):
        raise ValueError("\\udc80")
    """
    write(tmp_path, test_marked=source)
    run = run_pytest(tmp_path, "--fsdp-impl=tinyfsdp", "--fsdp-device=cpu", "-rx")
    assert (run.code, list(run.statuses.values())) == (1, ["error", "known-deviation"])
    assert [case["error_kind"] for case in run.cases.values()] == ["harness", "other"]
    assert "the mark's reason" in run.output
