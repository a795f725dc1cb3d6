"""The explainer finds each cause where it applies, and stays quiet where it does not."""

import functools
import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from fsdp_conformance.harness.cli.explain.causes import causes
from fsdp_conformance.harness.cli.explain.chart import chart
from fsdp_conformance.harness.cli.explain.data import Request, Survey, Usage
from support import ROOT, command, write

MODELS = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.dropout = nn.Linear(width, width), nn.Dropout(0.1)

    def forward(self, x):
        return self.dropout(self.linear(x).tanh())

def stack(width=256, rows=2, depth=8):
    return nn.Sequential(*(Block(width) for _ in range(depth))), torch.randn(rows, width)

def moved(device):
    model, batch = stack()
    return model.to(device), {"input": batch}

SCALE = torch.ones(8)

def scaled():
    model, batch = stack(8)
    return model, batch * SCALE

def misfit(): return stack(8)[0], torch.ones(2, 3)

def partly_frozen():
    model, batch = stack(8)
    model[0].requires_grad_(False)
    return model, batch

def checked():
    model, batch = stack(8)
    assert model[0].linear.weight.repeat(10_000, 1).max().item() < 0.5
    return model, batch

def sparse():
    model, batch = stack(8, 2000, 1)
    model[0].register_forward_hook(lambda module, args, y: y[y[:, 0] > 0.5].repeat(1, 100).sin())
    return model, batch

def half_frozen():
    model, batch = stack(8)
    model[0].requires_grad_(False)
    return model.bfloat16(), batch

def wide_batch(): return stack(32, 4096)
def tiny(): return stack(8)
def branching():
    model, batch = stack(8)
    model[1].register_forward_hook(lambda module, args, y: y if y.sum() > 0 else -y)
    return model, batch

def no_batch(): return stack()[0]
def broken(): raise KeyError("no such config")
"""
BLOCKS, SHAPES = "--wrap-class=Block", "--shapes-only"
RUNS = {
    "clean": ["mine:stack", BLOCKS, "--fsdp-world-size=4", "--json=clean.json"],
    "two ranks": ["mine.py:stack", BLOCKS, "--project=4", "--chart=step.svg", SHAPES],
    "mistakes": [
        *("mine:moved", "--wrap-class=Blok", "--optimizer=sgd", "--precision=true-bf16"),
        *("--accumulate=2", "--no-sync", "--json=mistakes.json"),
    ],
    "grad-op": [
        *("mine:wide_batch", "--wrap-size=1000", "--strategy=grad-op", "--accumulate=2", SHAPES)
    ],
    "no policy": ["mine:scaled", "--fsdp-impl=torch-fsdp2", "--no-advice"],
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("explain")
    write(directory, mine=MODELS)
    return directory


def explain(directory, *args):
    return command(directory, "explain", "--fsdp-impl=torch", "--fsdp-device=sim", *args)


@pytest.fixture(scope="module")
def printed(directory):
    @functools.cache
    def answer(name):
        run = explain(directory, *RUNS[name])
        assert run.returncode == 0, run.stdout + run.stderr
        real = SHAPES not in RUNS[name]
        assert ("It trains like the unsharded model" in run.stdout) == real
        assert ("no values were compared" in run.stdout) != real
        assert ("[4/4]" in run.stderr) == real
        return run.stdout

    return answer


def figures(text, row):
    line = next(line for line in text.splitlines() if line.startswith(row))
    scale = {"B": 1, "kB": 1e3, "MB": 1e6}
    return [float(n) * scale[unit] for n, unit in re.findall(r"([\d.]+) (B|kB|MB)", line)]


@pytest.mark.parametrize(
    ("run", "found"),
    [
        pytest.param("clean", "", marks=pytest.mark.slow),
        pytest.param("two ranks", "few-ranks", marks=pytest.mark.slow),
        (
            "mistakes",
            "policy-matches-nothing no-sync few-ranks stateless-optimizer moved-before-wrapping "
            "stored-in-fp32",
        ),
        pytest.param("grad-op", "no-resharding activations few-ranks", marks=pytest.mark.slow),
        pytest.param("no policy", "only-root small-model few-ranks", marks=pytest.mark.slow),
    ],
)
def test_exactly_the_causes_that_apply_are_named(printed, run, found):
    named = re.findall(r"^\[([a-z0-9-]+)\]", printed(run), re.MULTILINE)
    assert sorted(named) == sorted(found.split())


def test_advice_is_measured_and_the_best_comes_first(printed, directory):
    printed("mistakes")
    answer = json.loads((directory / "mistakes.json").read_text())
    advice = {each["changes"][0]: each for each in answer["advice"]}
    mended = {
        "--wrap-class=Block": "gathered",
        "--sync": None,  # On two ranks, whole bf16 takes as much as a shard of fp32.
        "--world-size=8": "parameters",
        "leave the model on the CPU": None,  # With only a root, the library moves it all at once.
        "build the model in bfloat16": "parameters",
    }
    assert advice.keys() == mended.keys()
    for change, field in mended.items():
        before, after = advice[change]["before"], advice[change]["after"]
        assert before["peak"] == pytest.approx(answer["library"]["peak"], rel=0.01)
        assert field is None or after[field] <= 0.6 * before[field], change
    needs = [max(each["after"]["peak"], each["after"]["start_up"]) for each in answer["advice"]]
    assert needs == sorted(needs)
    remedies = [each["remedies"][0] for each in answer["causes"][1:] if each["remedies"]]
    assert remedies == [change for change in advice if change != "--wrap-class=Block"]


@pytest.mark.slow
def test_the_json_has_the_public_names(printed, directory):
    printed("clean")
    answer, model = json.loads((directory / "clean.json").read_text()), 8 * 4 * 256 * 257
    assert (answer["causes"], answer["fits"], answer["training"]) == ([], None, "matches")
    for which, ranks in (("library", 4), ("ddp", 1)):
        usage = answer[which]
        assert (usage["parameters"], usage["host_start_up"] > model) == (model / ranks, True)
        assert 0 < usage["activations"] < usage["gradients"] < usage["optimizer"] < usage["peak"]
        assert usage["parameters"] < usage["start_up"] < usage["reserved"]


def test_a_policy_that_misses_comes_first_with_the_real_classes(printed):
    assert printed("mistakes").startswith("[policy-matches-nothing] The model has no module of")
    assert "--wrap-class=Block" in printed("mistakes").partition("\n\n")[0]


@pytest.mark.slow
def test_the_table_splits_the_bytes(printed):
    layer, text = 4 * 256 * 257, printed("clean")
    for row, copies in (("parameters", 1), ("gradients", 1), ("optimizer state", 2)):
        expected = [copies * 8 * layer / 4, copies * 8 * layer]
        assert figures(text, row) == pytest.approx(expected, rel=0.05)
    ours, ddp = figures(text, "gathered units")
    assert (layer * 0.99 <= ours <= 3 * layer, ddp) == (True, 0)
    assert figures(text, "activations")[0] < layer / 4
    assert figures(printed("mistakes"), "peak at start-up")[0] >= 8 * layer


@pytest.mark.slow
def test_a_projection_agrees_with_the_real_run(printed):
    projected = figures(printed("two ranks"), "peak on 4 ranks (projected)")[0]
    assert projected == pytest.approx(figures(printed("clean"), "peak of a step")[0], rel=0.1)


USAGE = Usage(9, 10**6, 10**6, 10**6, 9, 9, 10**7, 10**7, 0, [("forward", 10**7, 0)])


def test_reserved_memory_is_named_only_where_the_cache_is_large():
    survey = Survey(10**6, 4 * 10**6, "float32", False, ["Block"], [], 8)
    request = Request("m:f", 4, ("Block",))
    assert list(causes(request, survey, replace(USAGE, reserved=6 * 10**7), USAGE)) == []
    assert list(causes(request, survey, USAGE, USAGE)) == []
    (cause,) = causes(request, survey, replace(USAGE, reserved=3 * 10**8), USAGE)
    assert (cause.name, "300.0 MB" in cause.finding) == ("reserved", True)


@pytest.mark.slow
def test_the_chart_is_an_image_and_names_stay_text(printed, directory):
    printed("two ranks")
    image = ElementTree.parse(directory / "step.svg")
    assert len(image.findall("{*}polyline")) == 2
    hostile = ElementTree.fromstring(chart("a\0", {"<script>&": USAGE}))
    assert "<script>&: peak 10.0 MB" in [each.text for each in hostile.findall("{*}text")]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["mine:broken"], "the factory mine:broken failed: KeyError: 'no such config'"),
        (["mine:no_batch"], "must return (model, batch)"),
        (["mine:branching", SHAPES], "a branch or a count is taken from a tensor"),
        (["mine:checked", SHAPES], "The cause may be the assumption that a floating-point number"),
        (["mine:tiny", "--device-memory=40"], "expected a size such as 40GB"),
        (["mine:tiny", "--replicas=3"], "2 ranks cannot be cut into 3 replicas"),
        (["mine:tiny", "--json=mine.py"], "would write JSON over"),
        (["mine"], "a factory is module:function"),
        (["mine:tiny", "--no-sync"], "needs --accumulate"),
        (["mine:tiny", "--chart=mine.py"], "must end in .svg"),
    ],
)
def test_bad_input(directory, args, message):
    run = explain(directory, *args)
    assert (run.returncode, run.stdout) == (2 if "expected a" in message else 4, "")
    assert message in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.slow
def test_a_library_that_trains_wrongly_is_caught(directory, monkeypatch):
    monkeypatch.setenv("FSDP_FAULT", "one_gradient_element_is_off")
    faulty = f"--fsdp-impl={ROOT}/tests/faults/faulty_torch.py:FaultyTorch"
    run = explain(directory, "mine:tiny", BLOCKS, faulty, "--no-advice")
    assert run.returncode == 1
    assert "It does NOT train like the unsharded model" in run.stdout


@pytest.mark.slow
def test_real_ranks_answer_where_shapes_cannot(directory):
    run = explain(directory, "mine:branching", BLOCKS, "--device-memory=1kB")
    assert run.returncode == 0, run.stderr
    for words in ("It trains like", "memory runs out at start-up", "changes were not measured"):
        assert words in run.stdout


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["torch", "torch-fsdp2"])
def test_the_options_for_fine_tuning_train_alike(directory, impl):
    options = ("--lora=2", "--activation-checkpointing", "--cpu-offload", "--replicas=2")
    run = explain(directory, "mine:tiny", BLOCKS, *options, "--world-size=4", f"--fsdp-impl={impl}")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "(256 trained)" in run.stdout


@pytest.mark.slow
@pytest.mark.parametrize("factory", ["checked", "sparse"])
def test_a_wrong_assumption_does_not_reach_the_answer_of_real_ranks(directory, factory):
    run = explain(directory, f"mine:{factory}", BLOCKS)
    assert run.returncode == 0, run.stdout + run.stderr
    assert ("changes were not measured" in run.stdout, "->" in run.stdout) == (True, False)


@pytest.mark.slow
def test_what_an_accelerate_file_implies_is_done_or_stated(directory):
    (directory / "a.yaml").write_text(
        "mixed_precision: bf16\nnum_machines: 2\nnum_processes: 4\n"
        "fsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD, fsdp_activation_checkpointing: true}"
    )
    arguments = ("--accelerate-config=a.yaml", "--fsdp-impl=torch-orig-params", "--json=a.json")
    run = explain(directory, "mine:half_frozen", *arguments, SHAPES, "--device-memory=1kB")
    assert run.returncode == 0, run.stderr
    answer = json.loads((directory / "a.json").read_text())
    assert answer["ddp"]["parameters"] == 8 * 4 * 8 * 9
    assert "all are cast" in answer["assumptions"][0]
    assert answer["assumptions"][1].startswith("each Block is checkpointed")
    assert ["--world-size=8 --replicas=1"] in [each["changes"] for each in answer["advice"]]
    assert run.stdout.endswith("No configuration that was tried fits.\n")


@pytest.mark.slow
def test_a_batch_that_does_not_fit_is_not_blamed_on_the_library(directory):
    run = explain(directory, "mine:misfit")
    assert run.returncode == 4
    assert "the model fails on its batch before anything is sharded" in run.stderr


@pytest.mark.slow
def test_a_step_that_moves_a_frozen_weight_is_seen(directory):
    adapter = """
        from tinyfsdp.adapter import TinyAdapter, TinySharded

        class Decaying(TinySharded):
            def step(self):
                super().step()
                for weight in self.module.parameters():
                    if not weight.requires_grad:
                        weight.mul_(0.999)

        class Mine(TinyAdapter):
            def shard(self, recipe):
                return Decaying(recipe)
    """
    write(directory, decaying=adapter)
    run = explain(directory, "mine:partly_frozen", BLOCKS, "--fsdp-impl=decaying.py:Mine")
    assert run.returncode == 1, run.stderr
    assert "wrong step: 0.linear.weight" in run.stdout
