"""The rules of the verdict."""

import pytest

from fsdp_conformance.harness.report.model import CaseRecord
from fsdp_conformance.harness.report.selection import Selection
from fsdp_conformance.harness.report.verdict import gaps, judge


def verdict(level="core", status="passed", *, sizes=(2,), interrupted=False, **changes):
    cases = [
        CaseRecord("a.x[w2]", "a.x", "core", "passed", 2, 0.1, "", [], False),
        CaseRecord("a.y[w2]", "a.y", level, status, 2, 0.1, "", [], False),
    ]
    whole = {
        "chosen": [case.id for case in cases],
        "collected": {case.id: [case.clause, 2] for case in cases},
        "catalogue": ["a.x", "a.y"],
    }
    return judge(cases, gaps(cases, Selection(**whole | changes), sizes, interrupted))


@pytest.mark.parametrize("level", ["core", "optional"])
@pytest.mark.parametrize(
    ("status", "expected"),
    [
        *[(s, "conformant") for s in ("passed", "unexpected-pass")],
        *[(s, "not-conformant") for s in ("failed", "crashed", "hung", "known-deviation")],
        *[(s, "incomplete") for s in ("error", "skipped", "not-run")],
    ],
)
def test_required_cases_decide(level, status, expected):
    assert verdict(level, status) == expected
    assert verdict("recommended", status) == "conformant"


def test_an_undeclared_capability_is_no_fault():
    assert verdict("optional", "unsupported") == "conformant"


@pytest.mark.parametrize(
    "gap",
    [
        {"sizes": (1,)},
        {"interrupted": True},
        {"chosen": ["a.x[w2]"]},
        {"chosen": ["a.x[w2]", "a.y[w2]", "a.y[w3]"]},
        {"catalogue": ["a.x", "a.y", "b.z"]},
        {"catalogue": []},
    ],
)
def test_a_gap_makes_a_run_incomplete_but_hides_no_failure(gap):
    assert verdict(**gap) == "incomplete"
    assert verdict(status="failed", **gap) == "not-conformant"
