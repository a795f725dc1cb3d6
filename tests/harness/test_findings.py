"""Findings, profiles and baselines, from runs of broken libraries."""

import json
import re

import pytest

from support import SUITE, command, run_pytest, write

BROKEN = """
    import dataclasses, os
    import torch
    from fsdp_conformance.adapters.torch_fsdp1 import TorchAdapter
    from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Adapter, Fsdp2Sharded
    from fsdp_conformance.harness import Capability, Refused
    from tinyfsdp.adapter import TinyAdapter, TinySharded

    class Unclipped(TinySharded):
        def clip_grad_norm(self, max_norm, norm_type):
            return super().clip_grad_norm(2 * max_norm, norm_type)

    class TwoFaults(TinyAdapter):
        def shard(self, recipe):
            thawed = dataclasses.replace(recipe, model=lambda: recipe.model().requires_grad_())
            return Unclipped(thawed)

    class KeepsTheFirstPrecision(TinyAdapter):
        first = []

        def shard(self, recipe):
            if recipe.options.precision:
                self.first.append(recipe.options)
                recipe = dataclasses.replace(recipe, options=self.first[0])
            return TinySharded(recipe)

    class Refuses(TinyAdapter):
        capabilities = TinyAdapter.capabilities | {Capability.CPU_OFFLOAD}

        def shard(self, recipe):
            if recipe.options.cpu_offload:
                raise Refused("not today")
            return TinySharded(recipe)

    class Forgetful(Fsdp2Sharded):
        def load_shards(self, directory, optimizer):
            super().load_shards(directory, False)

    class LosesMoments(Fsdp2Adapter):
        capabilities = Fsdp2Adapter.capabilities - {Capability.OPTIMIZER_STATE}

        def manage(self, root, recipe):
            return Forgetful(root, recipe)

    class Fork(TorchAdapter):
        deviations = None

        def arguments(self, wrapping):
            return super().arguments(wrapping) | {"sync_module_states": False}
"""


def run(folder, adapter, *args, env=None):
    write(folder, broken=BROKEN)
    return run_pytest(folder, *SUITE, f"--fsdp-impl=broken.py:{adapter}", *args, env=env)


def profiles(report):
    return {each["name"]: each["status"] for each in report["profiles"]}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    clauses = "--fsdp-clause=clip.*,train.*frozen*,train.steps,train.evaluation,wrap.tied_*"
    env = {"GITHUB_STEP_SUMMARY": str(folder / "summary.md")}
    return folder, run(folder, "TwoFaults", clauses, "--fsdp-html=page.html", env=env)


@pytest.mark.slow
def test_two_faults_are_two_findings_with_their_triggers(two):
    report = two[1].report
    clip, frozen = sorted(report["findings"], key=lambda each: each["cases"][0])
    failed = [name for name, status in two[1].statuses.items() if status == "failed"]
    assert sorted(clip["cases"] + frozen["cases"]) == sorted(failed)
    assert re.match(r"all \d+ cases have a need for clip;", clip["trigger"])
    assert re.match(r"all \d+ cases have a frozen parameter;", frozen["trigger"])
    for finding in (clip, frozen):
        assert (finding["effect"], finding["alone"]) == ("wrong-result", "fails")
        assert finding["cases"][0] in finding["command"]
    assert profiles(report)["fine-tuning"] == "not-met"
    assert profiles(report)["training"] == "incomplete"


@pytest.mark.slow
def test_one_failure_is_printed_for_each_finding(two, tmp_path):
    output = two[1].output
    assert output.count("To run this case alone") == 2
    assert re.search(r"-v shows \d+ others", output)
    loud = run(tmp_path, "TwoFaults", "--fsdp-clause=clip.norm_and_result", "-v")
    assert loud.output.count("To run this case alone") == 3


@pytest.mark.slow
def test_each_output_leads_with_the_device_the_profiles_and_the_silent_findings(two):
    folder, done = two
    page = (folder / "page.html").read_text().partition("<body>")[2]
    texts = [
        done.output.partition("FSDP conformance")[2],
        page,
        (folder / "summary.md").read_text(),
    ]
    for text in texts:
        parts = ["simulated accelerator", "fine-tuning", "would not notice", "frozen parameter;"]
        places = [text.index(each) for each in (*parts, "lauses not met")]
        assert places == sorted(places)


@pytest.mark.slow
def test_a_failure_that_passes_alone_names_the_earlier_case(tmp_path):
    cases = "train.steps,precision.casts_inputs"
    done = run(tmp_path, "KeepsTheFirstPrecision", f"--fsdp-clause={cases}")
    (finding,) = done.report["findings"]
    earlier = "precision.casts_inputs[fp16-positional-w2]"
    assert (done.code, finding["alone"], finding["depends_on"]) == (1, "passes", earlier)
    assert f"it passes alone, and fails after {earlier}" in done.output
    unsure = run(tmp_path, "KeepsTheFirstPrecision", f"--fsdp-clause={cases}", "--fsdp-no-confirm")
    assert {each["alone"] for each in unsure.report["findings"]} == {None}


@pytest.mark.slow
def test_a_resume_that_loses_the_moments_says_so(tmp_path):
    done = run(tmp_path, "LosesMoments", "--fsdp-clause=state.resume_tied,hybrid.checkpoint")
    (finding,) = done.report["findings"]
    assert (finding["effect"], len(finding["cases"])) == ("lost-state", 2)
    for name in finding["cases"]:
        first = done.cases[name]["message"].partition("\n")[0]
        assert re.search("wrong output after 3 steps.*the optimizer's state was lost", first)


@pytest.mark.slow
def test_the_gate_follows_the_profiles_that_it_names(tmp_path):
    gate = "--fsdp-require-profile"
    cases = ["--fsdp-profile=fine-tuning,offload"]
    done = run(tmp_path, "Refuses", *cases, f"{gate}=fine-tuning")
    assert (done.code, done.report["verdict"]) == (0, "incomplete"), done.output
    assert {case["profile"] for case in done.report["cases"]} == {"fine-tuning", "offload"}
    assert "declares cpu_offload, and refused every case of it" in done.output
    done = run(tmp_path, "Refuses", "--fsdp-clause=train.frozen_units", f"{gate}=fine_tuning")
    assert done.code == 1
    assert "the profile fine-tuning is `incomplete`" in done.output
    assert run(tmp_path, "Refuses", "--setup-plan", *cases, f"{gate}=fine-tuning").code == 1


@pytest.mark.rare
def test_the_gate_does_not_pass_over_a_users_own_clause(tmp_path):
    mine = """
    from fsdp_conformance.harness import Level, clause

    @clause("mine.works", Level.CORE)
    def test(fsdp_world):
        "It must work."
        assert False
    """
    conftest = """
    def pytest_collection_modifyitems(items):
        ours = lambda item: hasattr(item, "profile") and item.clause.id != "mine.works"
        items[:] = [each for each in items if not ours(each) or each.profile == "memory"]
    """
    write(tmp_path, test_mine=mine, conftest=conftest)
    done = run(tmp_path, "Refuses", "test_mine.py", "--fsdp-require-profile=memory")
    assert (done.code, profiles(done.report)["memory"]) == (1, "met")


@pytest.mark.slow
def test_the_gate_passes_over_a_fault_in_another_profile(tmp_path):
    cases = ["--fsdp-profile=memory,fine-tuning", "--fsdp-no-confirm"]
    done = run(tmp_path, "TwoFaults", *cases, "--fsdp-require-profile=memory")
    assert (done.code, profiles(done.report)["fine-tuning"]) == (0, "not-met")


@pytest.mark.slow
def test_a_baseline_tells_inherited_findings_from_new_ones(tmp_path):
    cases = "--fsdp-clause=accumulate.offload,sync.frozen_parameters"
    done = run(tmp_path, "Fork", cases, "--fsdp-baseline=torch")
    found = {each["id"]: each for each in done.report["findings"]}
    assert {name: each["inherited"] for name, each in found.items()} == {
        "torch/offload-accumulation": True,
        "new-1": False,
    }
    assert "no_sync" in found["torch/offload-accumulation"]["workaround"]
    assert done.code == 1

    said = command(tmp_path, "compare", "torch", "report.json").stdout
    assert re.search(r"new in report.json: 1\n.*new-1.*\n\n.*inherits: 1\n.*offload-accum", said)
    assert command(tmp_path, "merge", "report.json", "-o", "merged.json").returncode == 0
    assert json.loads((tmp_path / "merged.json").read_text())["findings"] == [*found.values()]


@pytest.mark.rare
@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--fsdp-spec=0.3", "expected one of 0.1, 0.2"),
        ("--fsdp-level=must", "expected one of core"),
        ("--fsdp-require-profile=speed", "expected one of training"),
        ("--fsdp-require-profile=", "is empty"),
        ("--fsdp-spec=0.1 --fsdp-profile=memory", "0.1 has no profiles"),
        ("--fsdp-baseline=torhc", "The suite ships: accelerate"),
        ("--fsdp-baseline=broken.py", "is not JSON"),
    ],
)
def test_a_bad_option_is_refused_with_the_choices(tmp_path, option, said):
    done = run(tmp_path, "Refuses", *option.split())
    assert (done.code, said in done.output) == (4, True), done.output
