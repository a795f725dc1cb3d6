"""Models that this machine cannot hold: their bytes, and what needs their values."""

import json
from dataclasses import replace

import pytest

from fsdp_conformance.harness.cli.explain.data import OutOfMemory, Phase, Request
from fsdp_conformance.harness.cli.explain.jobs import Job, Obstacle, Setup, Task
from fsdp_conformance.harness.cli.explain.shapes_only import ShapesOnly
from support import ROOT, command, write

WIDTH, DEPTH, ROWS = 16_384, 8, 4096
LAYER, FEATURES = 4 * WIDTH**2, 4 * WIDTH * ROWS
MODELS = f"""
import numpy, torch
from torch import nn

class Block(nn.Module):
    def __init__(self, after, width):
        super().__init__()
        self.linear, self.after = nn.Linear(width, width, bias=False), after
        if width > 8:
            nn.init.trunc_normal_(self.linear.weight, std=0.02)

    def forward(self, x):
        return self.after(self.linear(x).tanh())

def stack(after=lambda y: y, width={WIDTH}, depth={DEPTH}, batch_size={ROWS}):
    blocks = (Block(after, width) for _ in range(depth))
    return nn.Sequential(*blocks), torch.randn(batch_size, width)

def on_meta():
    with torch.device("meta"):
        model, _ = stack()
    return model, torch.randn({ROWS}, {WIDTH})

def on_cuda():
    with torch.device("cuda"):
        return stack()

class Stage(nn.Sequential): ...

def uneven():
    stages = (Stage(*stack(width=1024, depth=depth)[0]) for depth in [1] * 50 + [20] + [1] * 50)
    return nn.Sequential(*stages), torch.randn(1, 1024)

def frozen():
    router = Block(lambda y: y if y.sum() > 0 else -y, 8).requires_grad_(False)
    return nn.Sequential(router, nn.Linear(8, 8)), torch.randn(2, 8)

def trillion(): return stack(width=100_000, depth=100)
def many_small_layers(): return stack(width=400, depth=4000, batch_size=1)

def filling_memory():
    return [numpy.ones(10**8) for _ in range(100)]

def forgiving(y):
    try:
        return y[: int(y.argmax())]
    except RuntimeError:
        return y

def every_other(y):
    return y[torch.arange(len(y), device=y.device) % 2 == 0].repeat(2, 1)

def steered():
    steps = {{
        "branch": lambda y: y if y.sum() > 0 else -y,
        "list": lambda y: y * y[0, :2].tolist()[0],
        "array": lambda y: y * float(y[0, :2].detach().cpu().numpy()[0]),
        "split": lambda y: torch.cat(y.tensor_split(y[0, :1].long().cpu())),
        "unique": lambda y: y * y.unique().sum(),
        "caught": forgiving,
        "number": lambda y: y / y.max().item(),
        "mask": lambda y: y * y[y > 0].square().sum(),
        "known mask": every_other,
    }}
    return lambda name: stack(steps[name], 8 if name == "branch" else {WIDTH}, depth=1)

for name in "branch,list,array,split,unique,caught,number,mask,known mask".split(","):
    globals()[name] = lambda name=name: steered()(name)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real-size")
    write(folder, large=MODELS)
    with ShapesOnly(Setup("torch", {}, 0, 300), print) as shapes:

        def run(factory="stack", task=Task.LIBRARY, **fields):
            request = replace(Request(f"{folder}/large.py:{factory}", 8, ("Block",)), **fields)
            return shapes.run({Job(task, request): factory})[0]

        yield run


@pytest.mark.parametrize(("ranks", "replicas"), [(8, None), (1024, None), (32, 4)])
def test_the_bytes_are_those_of_the_formulas(run, ranks, replicas):
    result = run(world_size=ranks, replicas=replicas)
    usage, shard = result.usage, DEPTH * LAYER * (replicas or 1) / ranks
    assert (result.message, result.assumptions) == ("", [])
    assert (usage.parameters, usage.gradients, usage.optimizer) == (shard, shard, 2 * shard)
    assert usage.activations == pytest.approx(DEPTH * FEATURES, rel=0.001)
    assert usage.host_start_up == pytest.approx(DEPTH * LAYER + FEATURES, rel=0.001)
    assert usage.start_up < usage.peak <= usage.reserved


def test_offload_moves_the_bytes_to_the_host(run):
    usage, shard = run(cpu_offload=True).usage, DEPTH * LAYER / 8
    assert (usage.parameters, usage.optimizer) == (0, 0)
    assert 4 * shard <= usage.host - FEATURES < 4.5 * shard


def test_one_large_unit_among_many_is_seen(run):
    assert 20 <= run("uneven", wrap_classes=("Stage",)).usage.gathered / (4 * 1024**2) <= 22


def test_no_sync_keeps_whole_gradients(run):
    kept = [run(accumulate=2, no_sync=each).usage.accumulated for each in (True, False)]
    assert kept == pytest.approx([DEPTH * LAYER, DEPTH * LAYER / 8], rel=0.001)


def test_checkpoints_and_lora_take_what_they_should(run):
    twice = run("mask", activation_checkpointing=True).usage.activations
    assert twice < 1.1 * FEATURES < run("mask").usage.activations / 2
    assert run(lora=8).usage.optimizer == 2 * DEPTH * 2 * 8 * WIDTH * 4 / 8


def test_where_the_model_is_built_changes_only_the_start(run):
    cpu, meta, cuda = (run(each).usage for each in ("stack", "on_meta", "on_cuda"))
    assert cpu.peak == meta.peak == cuda.peak
    assert meta.host_start_up < LAYER < cpu.host_start_up
    assert max(cpu.start_up, meta.start_up) < DEPTH * LAYER / 2 < DEPTH * LAYER < cuda.start_up
    assert run("on_cuda", build_on_cpu=True).usage.start_up == cpu.start_up


@pytest.mark.parametrize(
    ("fields", "capacity", "where"),
    [
        ({"factory": "on_cuda"}, 3.5 * LAYER, OutOfMemory(Phase.START_UP, "3.linear")),
        ({"batch_size": 16 * ROWS}, 20 * LAYER, OutOfMemory(Phase.FORWARD, "3.linear")),
        ({"wrap_classes": (), "world_size": 2}, 15 * LAYER, OutOfMemory(Phase.START_UP, "")),
        ({"task": Task.DDP}, 20.5 * LAYER, OutOfMemory(Phase.BACKWARD, "5.linear")),
        ({"task": Task.DDP}, 40 * LAYER, OutOfMemory(Phase.STEP, None)),
        ({"task": Task.DDP}, 49 * LAYER, None),
    ],
)
def test_it_says_where_memory_runs_out(run, fields, capacity, where):
    assert run(device_memory=int(capacity), **fields).usage.out_of_memory == where


def test_a_full_device_gives_up_its_cache_first(run):
    free = run().usage
    tight = run(device_memory=free.reserved - 1).usage
    assert (tight.out_of_memory, tight.peak) == (None, free.peak)
    assert tight.reserved < free.reserved


@pytest.mark.parametrize(
    ("factory", "words"),
    [
        ("branch", "a branch or a count"),
        ("frozen", "a branch or a count"),
        ("caught", "a branch or a count"),
        ("list", "tolist() reads"),
        ("array", "numpy() reads"),
        ("split", "reads a tensor's memory itself"),
        ("unique", "unique2 has a result that depends on values"),
    ],
)
@pytest.mark.parametrize("task", [Task.DDP, Task.LIBRARY])
def test_what_needs_values_is_refused_with_its_line(run, task, factory, words):
    result = run(factory, task)
    assert (result.obstacle, result.usage) == (Obstacle.NEEDS_VALUES, None)
    assert words in result.message
    assert "large.py" in result.message


@pytest.mark.parametrize(
    ("factory", "assumed"),
    [("number", ["a floating-point number"]), ("mask", ["a mask selects all"]), ("known mask", [])],
)
def test_an_assumption_is_stated_and_known_values_need_none(run, factory, assumed):
    result = run(factory)
    assert result.usage, result.message
    assert [
        each[: len(start)] for each, start in zip(result.assumptions, assumed, strict=True)
    ] == assumed


def test_a_trillion_parameters_take_no_memory(run):
    assert run("trillion", Task.DDP).usage.parameters >= 4 * 10**12


@pytest.mark.slow
def test_small_tensors_take_no_memory_either(run):
    """They have 2.6 GB, and a job is stopped at 2."""
    assert run("many_small_layers", Task.SURVEY).survey.elements == 4000 * 400**2


def test_memory_that_is_filled_around_torch_has_a_limit(run):
    result = run("filling_memory", Task.SURVEY)
    assert (result.obstacle, "NumPy" in result.message) == (Obstacle.LIMIT, True)


@pytest.mark.slow
def test_a_model_that_is_moved_before_it_is_wrapped(tmp_path):
    """The second worked example of the docs."""
    examples = ROOT / "examples/explain"
    arguments = (f"{examples}/decoder.py:moved", f"--accelerate-config={examples}/accelerate.yaml")
    run = command(tmp_path, "explain", *arguments, "--device-memory=36GB", "--json=answer.json")
    assert run.returncode == 0, run.stderr
    answer = json.loads((tmp_path / "answer.json").read_text())
    assert (answer["shapes_only"], answer["fits"]) == (True, False)
    assert answer["out_of_memory"]["phase"] == "start-up"
    assert answer["causes"][0]["name"] == "moved-before-wrapping"
    assert answer["library"]["start_up"] > 35e9 > 3.9 * answer["library"]["parameters"]
    assert answer["simplest"] == ["leave the model on the CPU", "--cpu-offload"]
    assert "fsdp_state_dict_type" in answer["ignored"]
    assert "no values were compared" in run.stdout
    assert run.stdout.split("\n\n")[-1].startswith("The simplest configuration tried that fits")
    assert "trying --cpu-offload" in run.stderr
