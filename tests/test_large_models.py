"""The harness is fair to compiled and quantised models, and ranks outlive meshes and graphs."""

import pytest

from fsdp_conformance.adapters.torch_fsdp1 import TorchOrigParamsAdapter
from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Adapter
from fsdp_conformance.harness import Capability, has_storage
from fsdp_conformance.models.quantised import Frozen
from support import SUITE, run_pytest, write

PROBED = """
import contextlib

import pytest, torch
from torch._dynamo import convert_frame

from fsdp_conformance.harness import Compile, Meter, expose_races, record_collectives
from fsdp_conformance.harness.probes.streams import delays
from fsdp_conformance.models.stack import Stack

def graphs(world, whole, probes):
    torch.compiler.reset()
    found = []

    def backend(graph, inputs):
        found.append(graph.code)
        return graph

    plan = Compile(whole, backend)
    model = world.shard(world.recipe(lambda: Stack(3, 7), Stack.units(3), compile=plan))
    with contextlib.ExitStack() as stack:
        for probe in probes:
            stack.enter_context(probe)
        for _ in range(2):
            model.backward(model.forward(torch.ones(2, 7, device=world.device)).sum())
    return found

@pytest.mark.parametrize("whole", [False, True])
def test_graphs(fsdp_world, monkeypatch, whole):
    device, traced, convert = fsdp_world.device, set(), convert_frame.ConvertFrame.__call__

    def noting(self, frame, *args, **kwargs):
        traced.add(frame.f_code.co_filename.split("/")[-2])
        return convert(self, frame, *args, **kwargs)

    monkeypatch.setattr(convert_frame.ConvertFrame, "__call__", noting)
    plain = graphs(fsdp_world, whole, [])
    assert plain
    Meter(device)
    assert graphs(fsdp_world, whole, [record_collectives(), expose_races(device, 0)]) == plain
    assert graphs(fsdp_world, whole, [delays(device, 0, in_modules=False)]) == plain
    assert "models" in traced and not traced & {"probes", "simulator", "worker"}, traced

def test_watching(fsdp_world):
    fsdp_world.trial(fsdp_world.recipe(lambda: Stack(2, 7), ["1"], compile=Compile()), watch=True)
"""

ALWAYS = """
from dataclasses import replace

from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Adapter
from fsdp_conformance.harness import Capability, Compile

class Always(Fsdp2Adapter):
    capabilities = Fsdp2Adapter.capabilities | {Capability.ONLY_COMPILED}

    def shard(self, recipe):
        options = replace(recipe.options, compile=recipe.options.compile or Compile())
        return super().shard(replace(recipe, options=options))
"""

DERIVED = """
from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Adapter
from fsdp_conformance.harness import Capability, GradsFromStep

class Engine(GradsFromStep):
    def __init__(self, inner):
        super().__init__(inner.recipe)
        self.inner = inner

    def forward(self, *args): return self.inner.forward(*args)
    def backward(self, loss): self.inner.backward(loss)
    def apply_step(self): self.inner.step()
    def zero_grad(self, set_to_none=True): self.inner.zero_grad(set_to_none)
    def train(self, mode=True): self.inner.train(mode)
    def full_state(self): return self.inner.full_state()

class Derived(Fsdp2Adapter):
    capabilities = {Capability.PACKED_WEIGHTS}

    def shard(self, recipe):
        return Engine(super().shard(recipe))
"""


def test_probes_change_no_graph(tmp_path):
    write(tmp_path, test_probed=PROBED)
    run = run_pytest(tmp_path, "--fsdp-impl=torch-orig-params", "--fsdp-device=sim")
    assert list(run.statuses.values()) == ["passed", "passed", "not-run"], run.output
    assert "would change what is compiled" in run.cases["test_watching[w2]"]["message"]


@pytest.mark.rare
def test_a_library_that_only_runs_compiled_is_not_blamed_for_what_probes_cannot_see(tmp_path):
    write(tmp_path, always=ALWAYS)
    clauses = "--fsdp-clause=memory.peaks,wrap.freed_after_use,parallel.tensor_sequence"
    run = run_pytest(tmp_path, *SUITE, "--fsdp-impl=always.py:Always", "--fsdp-device=sim", clauses)
    by_clause = {(case["clause"], case["status"]) for case in run.cases.values()}
    not_run = {(each, "not-run") for each in ("wrap.freed_after_use", "parallel.tensor_sequence")}
    assert by_clause == {("memory.peaks", "passed"), *not_run}
    assert run.report["incomplete"][-1].endswith("cases could not look into a compiled forward")
    assert run.report["implementation"]["waivers"] == ["only_compiled"]


@pytest.mark.rare
def test_packed_codes_are_no_gradients_where_those_are_derived_from_a_step(tmp_path):
    write(tmp_path, derived=DERIVED)
    clause = "--fsdp-clause=subclass.packed[fp32-w2]"
    run = run_pytest(tmp_path, *SUITE, "--fsdp-impl=derived.py:Derived", clause)
    assert list(run.statuses.values()) == ["passed"], run.output


@pytest.mark.rare
def test_without_a_compiler_no_library_is_blamed(tmp_path):
    arguments = "--fsdp-impl=torch-fsdp2", "--fsdp-clause=compile.steady_state"
    run = run_pytest(tmp_path, *SUITE, *arguments, env={"TORCHDYNAMO_DISABLE": "1"})
    assert set(run.statuses.values()) == {"not-run"}, run.output


@pytest.mark.parametrize("base", [TorchOrigParamsAdapter, Fsdp2Adapter])
def test_an_older_subclass_is_not_asked_what_its_own_shard_would_ignore(base):
    class Older(base):
        def shard(self, recipe): ...

    class Newer(Older):
        capabilities = base.capabilities

    class Renamed(base):
        name = "renamed"

    asked = {Capability.TENSOR_PARALLEL, Capability.COMPILED_MODEL, Capability.ASYNC_SAVE}
    assert Older().capabilities.isdisjoint(asked)
    assert Capability.HYBRID in Older().capabilities
    assert Newer().capabilities == Renamed().capabilities == base().capabilities >= asked


def test_a_subclass_has_no_storage_once_an_inner_tensor_is_freed():
    weight = Frozen(4, plain=False).weight
    assert has_storage(weight)
    weight.parts[-1].untyped_storage().resize_(0)
    assert not has_storage(weight)


@pytest.mark.slow
def test_ranks_stay_warm(tmp_path):
    cases = [
        *("parallel.context[halves-w4]", "parallel.experts_clip[l2-w4]"),
        *("parallel.pipeline[1f1b-flat-w4]", "parallel.tensor[even-sequence-w4]"),
        *("parallel.tensor_async_save[w4]", "compile.shapes[units-w4]"),
        "subclass.checkpoint[trainable-sharded-w4]",
    ]
    arguments = "--fsdp-impl=torch-fsdp2", "--fsdp-device=sim", "--fsdp-world-size=4"
    run = run_pytest(tmp_path, *SUITE, *arguments, f"--fsdp-clause={','.join(cases)}")
    assert list(run.statuses.values()) == ["passed"] * len(cases), run.output
    assert "ranks were replaced" not in run.output
