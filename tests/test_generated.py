"""Generated scenarios: what is drawn, and what becomes of a failure."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_conformance.harness import Capability, Conditions, ScenarioFeature
from fsdp_conformance.harness.adapter.loading import load_adapter
from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.report.deviation_files import load_deviations
from fsdp_conformance.harness.search.defaults import AVOIDED_BY_DEFAULT
from fsdp_conformance.harness.search.engine import Plan, Search
from fsdp_conformance.harness.search.space import conditions_for
from fsdp_conformance.harness.signals import ErrorKind
from fsdp_conformance.harness.spec.clauses import catalogue
from fsdp_conformance.harness.spec.status import Status
from fsdp_conformance.suites import scenarios as language
from fsdp_conformance.suites.scenarios import shrinking, texts
from fsdp_conformance.suites.scenarios.confining import confine
from fsdp_conformance.suites.scenarios.drawing import scenarios
from fsdp_conformance.suites.scenarios.features_of_set_ups import SET_UPS
from fsdp_conformance.suites.scenarios.features_of_steps import STEPS
from fsdp_conformance.suites.test_generated import Scenarios
from support import SUITE, command, run_pytest, write

ALL = Conditions(frozenset(Capability), 2)
BARE = Conditions(frozenset(), 2)
seeded = settings(max_examples=40, derandomize=True, database=None, deadline=None)

FAULTY = """
    import os, time
    import torch, torch.distributed as dist
    import tinyfsdp.adapter

    class Fragile(tinyfsdp.adapter.TinySharded):
        evaluated = False

        def train(self, mode=True):
            self.evaluated |= not mode
            super().train(mode)

        def step(self):
            if self.evaluated and dist.get_rank() == 1:
                if os.environ["HOW"] == "crashed":
                    os.abort()
                time.sleep(600)
            super().step()

    class Faulty(tinyfsdp.adapter.TinyAdapter):
        capabilities = frozenset()

        def shard(self, recipe):
            return Fragile(recipe)
"""
FORGETFUL = """
    from pathlib import Path
    from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Adapter

    entries = Fsdp2Adapter.deviations.read_text().split("[[deviation]]")
    kept = [each for each in entries if "forward_before_step" not in each]
    Path("less.toml").write_text("[[deviation]]".join(kept))

    class Forgetful(Fsdp2Adapter):
        capabilities = frozenset()
        deviations = Path("less.toml").resolve()
"""


def pasted(output):
    return re.search(r"^from fsdp_conformance.*?^    play\(.*?$", output, re.M | re.S)[0]


def kinds(source):
    return re.findall(r"(\w+)\(", source.partition("scenario = ")[2].partition("play(")[0])


@seeded
@given(scenarios(ALL))
def test_a_scenario_survives_both_of_its_texts(scenario):
    assert texts.decode(texts.encode(scenario)) == scenario
    assert eval(texts.as_python(scenario), vars(language).copy()) == scenario


@seeded
@given(scenarios(BARE))
def test_without_capabilities_only_the_required_part_is_drawn(scenario):
    for each in (scenario, *(confine(s, BARE) for s in shrinking.simpler(scenario))):
        source = texts.as_python(each)
        assert not re.search(
            r"Clip|Freeze|Summon|Save|Load|Move|sync=|reentrant|tuning|what=", source
        )
        assert not re.search(r"strategy|prefetch|precision|offload|replicas", source)


@seeded
@given(st.data())
def test_steering_leaves_out_a_forward_between_backward_and_step(data):
    scenario = data.draw(scenarios(replace(ALL, deviating={"train.forward_before_step"})))
    assert "Evaluate Step" not in " ".join(type(each).__name__ for each in scenario.steps)


@seeded
@given(scenarios(replace(ALL, spec="0.1")))
def test_specification_0_1_draws_nothing_of_a_later_one(scenario):
    later = r"Halve|Move|inference|tuning|call=|hooked|fused|rmsprop"
    assert not re.search(later, texts.as_python(scenario))


@pytest.mark.parametrize("impl", ["torch", "torch-orig-params", "torch-fsdp2"])
def test_the_default_scenarios_resume_under_an_optimizer_with_state_and_train_on(impl):
    adapter, drawn = load_adapter(impl), []
    known = load_deviations(adapter.deviations)
    known = [each for each in known if each.holds_for([impl], adapter.version, "sim")]
    conditions = conditions_for(frozenset(adapter.capabilities), 2, known)

    def note(example):
        drawn.append(texts.decode(example))
        return Outcome(Status.PASSED, "")

    Search(Scenarios(), conditions, note, Plan()).run(40)

    resuming = re.compile(r"Step.*Save\(kind.*Load.*Accumulate.*Step.*Accumulate", re.DOTALL)
    stateful = [texts.as_python(each.steps) for each in drawn if each.optimizer != "sgd"]
    assert resuming.search(stateful[0])
    assert sum(bool(resuming.search(steps)) for steps in stateful) >= 4


def test_resharding_the_root_hides_no_trigger_from_the_steering():
    """A scenario can keep its units gathered, whatever the adapter's option says."""
    adapter = load_adapter("torch-fsdp2")
    known = load_deviations(adapter.deviations)

    def avoided(value):
        about = (["torch-fsdp2"], adapter.version, "sim", {"reshard_after_forward": value})
        return conditions_for(frozenset(), 2, [e for e in known if e.holds_for(*about)]).avoided

    assert ScenarioFeature.FORWARD_BEFORE_STEP in avoided("true")
    assert avoided("true") == avoided("false") == avoided("none")


def test_a_default_that_names_a_case_spares_a_library_that_fails_only_others():
    known = replace(ALL, deviating={"a.b"}, deviating_cases={"a.b[sgd-*]"})
    assert [known.deviates(each) for each in ("a.b", "a.b[sgd-w2]")] == [True, True]
    assert [known.deviates(each) for each in ("a.c", "a.b[adam-w2]")] == [False, False]


def test_every_feature_has_a_rule_and_every_default_a_clause():
    assert {*SET_UPS, *STEPS} == set(ScenarioFeature)
    assert {each.partition("[")[0] for each in AVOIDED_BY_DEFAULT} <= {c.id for c in catalogue()}


@pytest.mark.parametrize(
    ("lines", "avoided"),
    [
        ('case = "train.steps[*-adam-*]"', {"adam"}),
        ('clause = "train.outside_modules"', {"frozen_root", "no_sync_while_frozen"}),
        ('clause = "state.load"\navoid = "adam"', {"adam"}),
        ('clause = "state.load"\navoid = []', set()),
        ('clause = "state.load"\navoid = "adam"\nworld_sizes = 3', set()),
    ],
)
def test_a_deviation_says_what_to_avoid_or_leaves_it_to_its_clause(tmp_path, lines, avoided):
    (path := tmp_path / "known.toml").write_text(f'[[deviation]]\nreason = "x"\n{lines}')
    assert conditions_for(frozenset(), 2, load_deviations(path)).avoided == avoided


@pytest.mark.slow
def test_an_avoided_feature_never_reaches_the_library_and_the_report_names_it(tmp_path):
    library = """
    import torch, tinyfsdp.adapter

    class NoAdam(tinyfsdp.adapter.TinyAdapter):
        capabilities = frozenset()
        deviations = None

        def shard(self, recipe):
            sharded = super().shard(recipe)
            assert not isinstance(sharded.optimizer, torch.optim.Adam), "no Adam here"
            return sharded
    """
    write(tmp_path, no_adam=library)
    entry = '[[deviation]]\nclause = "clip.*"\nreason = "x"\navoid = ["adam"]'
    (tmp_path / "known.toml").write_text(entry)
    options = (*SUITE, "--fsdp-clause=generated.*", "--fsdp-impl=no_adam.py:NoAdam")
    (case,) = run_pytest(tmp_path, *options).cases.values()
    assert (case["status"], case["avoided"]) == ("failed", [])
    run = run_pytest(tmp_path, *options, "--fsdp-expect=known.toml")
    (case,) = run.cases.values()
    assert (case["status"], case["avoided"]) == ("passed", ["adam"])
    assert "generated scenarios avoided: adam" in run.output


@pytest.mark.parametrize("how", ["crashed", "hung"])
@pytest.mark.slow
def test_an_accident_is_shrunk_to_a_test_that_shows_it(tmp_path, how):
    write(tmp_path, faulty=FAULTY)
    options, env = ["--fsdp-impl=faulty.py:Faulty", "--fsdp-timeout=4"], {"HOW": how}
    run = run_pytest(tmp_path, *SUITE, "--fsdp-clause=generated.*", *options, env=env)
    (case,) = run.cases.values()
    assert (case["status"], case["level"]) == (how, "recommended"), run.output
    source = pasted(case["message"])
    assert sorted(kinds(source)) == ["Accumulate", "Evaluate", "Scenario", "Step"]

    write(tmp_path, test_pasted=source)
    assert run_pytest(tmp_path, *options, env=env).statuses == {"test_scenario[w2]": how}
    assert not (tmp_path / ".hypothesis").exists()


@pytest.mark.slow
def test_fuzz_finds_the_stale_weights_of_released_torch(tmp_path):
    write(tmp_path, forgetful=FORGETFUL)
    options = ["--fsdp-impl=forgetful.py:Forgetful", "--fsdp-seed=0", "--max-failures=1"]
    done = command(tmp_path, "fuzz", *options, "--time=5m")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "wrong output after 1 step" in done.stdout
    assert re.search(r"(Evaluate|Forward) Step", " ".join(kinds(pasted(done.stdout))))
    assert re.search(r"^# pytest .*forgetful.py:Forgetful .*--fsdp-seed=0", done.stdout, re.M)


class Letters:
    def examples(self, conditions):
        return st.just("long")

    def simpler(self, example, conditions):
        return [example[:-1]]

    def avoided(self, conditions):
        return []

    def as_test(self, example, world_size):
        return f"<{example}>"


def search_letters(then, plan):
    def attempt(example):
        return Outcome(Status.FAILED, "wrong") if len(example) > 2 else then()

    return Search(Letters(), BARE, attempt, plan).run(1)


def test_an_error_while_shrinking_does_not_lose_the_failure():
    outcome = search_letters(lambda: Outcome(Status.ERROR, "broken"), Plan())
    assert (outcome.status, outcome.summary) == ("failed", "wrong")
    assert re.search("found in time.*<lon>.*ended the search: broken", outcome.details, re.S)


def test_an_interruption_while_shrinking_does_not_lose_the_failure():
    def interrupt():
        raise KeyboardInterrupt

    tallies = []
    with pytest.raises(KeyboardInterrupt):
        search_letters(interrupt, Plan(watch=tallies.append))
    assert [each.test for each in tallies[-1].failures] == ["<lon>"]


@pytest.mark.parametrize(
    ("kinds", "excused"),
    [
        ([ErrorKind.ILL_CONDITIONED], True),
        ([ErrorKind.ILL_CONDITIONED, ErrorKind.MISMATCH], False),
        ([ErrorKind.HARNESS], False),
    ],
)
def test_only_rounding_on_all_ranks_excuses_an_error(kinds, excused):
    error = Outcome(Status.ERROR, "the case is too ill-conditioned to judge a library", kinds=kinds)
    tallies = []
    search_letters(lambda: error, Plan(watch=tallies.append))
    assert (bool(tallies[-1].undecided), bool(tallies[-1].stopped)) == (excused, not excused)


@pytest.mark.slow
def test_fuzz_ends_in_time_and_says_what_it_did(tmp_path):
    done = command(tmp_path, "fuzz", "--fsdp-impl=tinyfsdp", "--fsdp-seed=0", "--time=3")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"tinyfsdp 1.0 on sim .*: [1-9]\d* scenarios passed", done.stdout)
    assert "such as 90s" in command(tmp_path, "fuzz", "--fsdp-impl=x", "--time=soon").stderr
    refused = command(tmp_path, "fuzz", "--fsdp-impl=x", "--fsdp-timeout=abc")
    assert refused.stderr.strip().endswith("expected seconds, above 0, got 'abc'")
