"""The rules of profiles, on reports that are made up from the specification's own cases."""

import functools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_conformance.harness import Capability, Effect, Level
from fsdp_conformance.harness.cli.required import required_in
from fsdp_conformance.harness.report import baselines
from fsdp_conformance.harness.report.judging import gaps_of, judged
from fsdp_conformance.harness.report.scopes import SCOPES
from fsdp_conformance.harness.spec.status import Status

ALL = frozenset(map(str, Capability))


@functools.cache
def flawless():
    real = baselines.read_shipped("torch")
    clean = {"status": Status.PASSED, "effect": None, "deviation": "", "refused": False}
    return replace(real, cases=[replace(case, **clean) for case in real.cases])


def report(faults=None, lacking=(), refused=(), spec="0.2"):
    """As a run would end. `faults` has effects by case id."""

    def outcome(case):
        if not set(lacking).isdisjoint(case.needs):
            return replace(case, status=Status.UNSUPPORTED)
        if case.id in refused and case.level == Level.CORE:
            return replace(case, status=Status.FAILED, effect=Effect.INTERFACE, refused=True)
        if case.id in refused:
            return replace(case, status=Status.UNSUPPORTED, refused=True)
        effect = (faults or {}).get(case.id)
        return replace(case, status=Status.FAILED, effect=effect) if effect else case

    whole = flawless()
    library = replace(whole.implementation, capabilities=sorted(ALL.difference(lacking)))
    made = replace(
        whole, spec_version=spec, implementation=library, cases=[*map(outcome, whole.cases)]
    )
    selection = required_in(whole).having([case.id for case in whole.cases])
    return judged(made, selection, gaps_of(made, selection))


def unmet(made):
    return {p.name: p.status for p in made.profiles if p.status != "met"}


def needing(capability):
    return [case.id for case in flawless().cases if capability in case.needs]


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_neither_declaring_less_nor_refusing_meets_a_profile(data):
    faulty = data.draw(st.lists(st.sampled_from(flawless().cases), min_size=1, max_size=6))
    faults = {case.id: data.draw(st.sampled_from(Effect)) for case in faulty}
    lacking = data.draw(st.sets(st.sampled_from(sorted(ALL)), max_size=2))
    # A vendor would aim at what fails.
    aims = sorted({each for case in faulty for each in case.needs} or ALL)
    dropped = data.draw(st.sets(st.sampled_from(aims)))
    refused = data.draw(st.sets(st.sampled_from(sorted(faults))))

    before = unmet(report(faults, lacking))

    assert before.keys() <= unmet(report(faults, lacking | dropped)).keys()
    assert before.keys() <= unmet(report(faults, lacking, refused)).keys()
    assert before.keys() <= unmet(report(faults, lacking | dropped, refused)).keys()


def test_a_flawless_library_meets_every_profile():
    assert unmet(report()) == {}


def test_declaring_nothing_offers_only_what_needs_nothing():
    assert unmet(report(lacking=ALL)) == dict.fromkeys(
        set(SCOPES) - {"training", "memory"}, "not-offered"
    )


@pytest.mark.parametrize(
    ("case", "effect", "expected"),
    [
        ("accumulate.offload[fp32-w2]", "exception", {"offload": "not-met"}),
        ("train.forward_before_step[nested-w2]", "wrong-result", {"irregular": "not-met"}),
        ("train.dataclasses[w2]", "wrong-result", {"training": "not-met"}),
        ("train.dataclasses[w2]", "lost-state", {"training": "not-met"}),
        ("train.dataclasses[w2]", "exception", {}),
        ("summon.names_on_root[bare-shallow-w2]", "interface", {}),
    ],
)
def test_one_fault_counts_against_its_own_profile(case, effect, expected):
    made = report({case: Effect(effect)})
    assert [finding.cases for finding in made.findings] == [[case]]
    assert unmet(made) == expected


def test_a_fault_under_offload_leaves_what_does_without_it():
    made = report(dict.fromkeys(needing("cpu_offload"), Effect.WRONG_RESULT))
    blocked = dict.fromkeys(["wrapper-api", "parallel", "subclass"], "blocked")
    assert unmet(made) == {"offload": "not-met", **blocked}


def test_a_fault_in_plain_training_blocks_the_profiles_that_it_fails():
    faults = {case.id: Effect.WRONG_RESULT for case in flawless().cases if case.profile != "memory"}
    blocked = dict.fromkeys(set(SCOPES) - {"memory"}, "blocked")
    assert unmet(report(faults)) == blocked | {"training": "not-met"}


def test_a_refusal_is_never_met_but_a_fault_only_of_a_required_case():
    assert unmet(report(refused=["train.dataclasses[w2]"])) == {"training": "incomplete"}
    assert unmet(report(refused=["accumulate.offload[fp32-w2]"])) == {"offload": "not-met"}


def test_a_capability_that_is_always_refused_is_not_conformant_since_0_2():
    every = needing("meta_init")
    assert report(refused=every[:3]).verdict == "conformant"
    assert report(refused=every, spec="0.1").verdict == "conformant"
    made = report(refused=every)
    assert made.verdict == "incomplete"
    assert "the adapter declares meta_init, and refused every case of it" in made.incomplete
