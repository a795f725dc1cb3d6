"""The comparisons can fail, and say how."""

import pytest
import torch

from fsdp_conformance.harness import assert_close, assert_same_tensors
from fsdp_conformance.harness.signals import HarnessError
from fsdp_conformance.harness.testing.tolerance import SINGLE, tolerances
from support import SUITE, run_pytest, write

RIGHT = torch.arange(1.0, 7.0)


def changed(where, value):
    tensor = RIGHT.clone()
    tensor[where] = value
    return tensor


@pytest.mark.parametrize(
    ("actual", "message"),
    [
        (2 * RIGHT, "6 of 6 elements differ, exactly 2× the reference"),
        (changed(-1, 6.1), r"only the last; at \[5\] expected 6, got 6.0999"),
        (changed(slice(3, 6), 0), "only the run from 3 to 5"),
        (changed(2, torch.nan), "some not finite"),
        (0 * RIGHT, "all are zero"),
        (RIGHT[None], r"expected shape \(6,\), got \(1, 6\)"),
        (RIGHT.to("meta"), "its storage is freed"),
        (None, "expected a tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_difference_is_described(actual, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(actual, RIGHT, "it", tolerance=0.01)


def test_names_must_match():
    with pytest.raises(AssertionError, match=r"a is missing\s+b should not be there"):
        assert_same_tensors({"b": RIGHT}, {"a": RIGHT}, "it")


def test_tolerances_follow_the_twin_and_are_bounded():
    def allowed(error, scale=6.0):
        reference = {"a": RIGHT.double()}
        return tolerances(reference, {"a": reference["a"] + error}, {"a": scale}, SINGLE)["a"]

    assert allowed(0, scale=0) == 0
    assert 0 < allowed(0) < 1e-5
    assert allowed(1e-4) == pytest.approx(16e-4)
    for error in (0.5, torch.nan):
        with pytest.raises(HarnessError, match="too ill-conditioned"):
            allowed(error)


ENGINE = """
import os
from fsdp_conformance.adapters.ddp import DdpSharded
from fsdp_conformance.harness import Adapter, GradsFromStep

class Engine(GradsFromStep):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.inner = DdpSharded(recipe)

    def forward(self, *args, **kwargs): return self.inner.forward(*args, **kwargs)
    def backward(self, loss): self.inner.backward(loss)
    def zero_grad(self, set_to_none=True): self.inner.zero_grad(set_to_none)
    def train(self, mode=True): self.inner.train(mode)
    def full_state(self): return self.inner.full_state()

    def apply_step(self):
        for weight in self.inner.module.parameters():
            if weight.grad is not None:
                weight.grad *= float(os.environ["FACTOR"])
        self.inner.step()

class Hiding(Adapter):
    def shard(self, recipe):
        return Engine(recipe)
"""


@pytest.mark.slow
def test_gradients_can_be_derived_from_a_step(tmp_path):
    write(tmp_path, engine=ENGINE)
    options = (*SUITE, "--fsdp-impl=engine.py:Hiding", "--fsdp-device=cpu")
    right = run_pytest(
        tmp_path, *options, "--fsdp-clause=accumulate.*,train.*", env={"FACTOR": "1"}
    )
    assert {case["status"] for case in right.cases.values() if case["level"] == "core"} == {
        "passed"
    }
    wrong = run_pytest(tmp_path, *options, "--fsdp-clause=accumulate.sums", env={"FACTOR": "1.01"})
    assert set(wrong.statuses.values()) == {"failed"}
    assert "exactly 1.01× the reference" in wrong.cases["accumulate.sums[sgd-nested-w2]"]["message"]


SATURATED = """
import torch
from fsdp_conformance.harness import Precision, world_size

class Saturating(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        torch.nn.init.eye_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def forward(self, x):
        return super().forward(x).tanh()

def backward(world, value):
    trial = world.trial(world.recipe(Saturating, precision=Precision(torch.bfloat16)))
    trial.backward(trial.forward(torch.full((1, 2), value, requires_grad=True)))

@world_size(2)
def test_one_rank(fsdp_world):
    backward(fsdp_world, 4.0 if fsdp_world.rank else 0.5)

@world_size(2)
def test_all_ranks(fsdp_world):
    backward(fsdp_world, 4.0)
"""


@pytest.mark.rare
def test_input_gradients_are_ill_conditioned_only_if_they_vanish_on_all_ranks(tmp_path):
    write(tmp_path, test_saturated=SATURATED)
    run = run_pytest(tmp_path, "test_saturated.py", "--fsdp-impl=tinyfsdp")
    assert list(run.statuses.values()) == ["passed", "error"]
    assert "too ill-conditioned" in run.output
