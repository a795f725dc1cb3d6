"""The reference on more than one axis: batches by coordinate, and a group for each parameter."""

import os

import pytest

from support import run_pytest, write

LIBRARY = os.environ.get("FSDP_LIBRARY")
ADAPTERS = [LIBRARY] if LIBRARY else ["torch", "torch-orig-params", "tinyfsdp", "ddp"]

SOURCE = """
from dataclasses import replace

import pytest, torch
from torch import nn

from fsdp_conformance.harness import Capability, world_size

pytestmark = world_size(4)

class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))

    def batch(self, generator):
        return (torch.randn(2, 3, generator=generator),)

def on_mesh(world, data):
    mesh = world.mesh(outer=2, inner=2)
    return world.recipe(Model, ["2"], mesh=mesh, group=mesh.get_group(data))

def same_as_rank_0(world, trial):
    batches = world.stack(trial.batch()[0])
    return [rank for rank, each in enumerate(batches) if torch.equal(each, batches[0])]

@pytest.mark.parametrize(("data", "peers"), [("outer", [0, 1]), ("inner", [0, 2])])
def test_batches(fsdp_world, data, peers):
    recipe = on_mesh(fsdp_world, data)
    trial = fsdp_world.trial(recipe)
    assert same_as_rank_0(fsdp_world, trial) == peers
    trial.train()
    assert same_as_rank_0(fsdp_world, fsdp_world.trial(replace(recipe, mesh=None))) == [0]

@pytest.mark.parametrize("obeyed", [True, False])
def test_groups(fsdp_world, monkeypatch, obeyed):
    pairs = fsdp_world.subgroup([[0, 2], [1, 3]])
    if not obeyed:
        adapter, shard = fsdp_world.adapter, fsdp_world.adapter.shard
        monkeypatch.setattr(adapter, "shard", lambda r: shard(replace(r, unit_groups={})))
    trial = fsdp_world.trial(fsdp_world.recipe(Model, ["2"], unit_groups={"2": pairs}))
    trial.backward(trial.forward())
    trial.check_grads()

def test_older_adapter(fsdp_world, monkeypatch):
    older = fsdp_world.adapter.capabilities - {Capability.MESH}
    monkeypatch.setattr(fsdp_world.adapter, "capabilities", older)
    fsdp_world.trial(on_mesh(fsdp_world, "outer"))

def test_bad_meshes(fsdp_world):
    mesh = fsdp_world.mesh(outer=2, inner=2)
    with pytest.raises(ValueError, match="outside its mesh"):
        fsdp_world.recipe(Model, mesh=mesh["inner"])
    fsdp_world.mesh(data=3)
"""


def test_the_reference_follows_the_mesh(tmp_path):
    write(tmp_path, test_mesh=SOURCE)
    run = run_pytest(tmp_path, "--fsdp-impl=torch-fsdp2")
    statuses = ["passed"] * 3 + ["failed", "unsupported", "error"]
    assert list(run.statuses.values()) == statuses, run.output
    assert (
        "wrong gradients after 0 steps: 2.weight" in run.cases["test_groups[False-w4]"]["message"]
    )
    assert "does not fit 4 ranks" in run.cases["test_bad_meshes[w4]"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_adapters_that_declare_a_mesh_train_on_one(tmp_path, adapter):
    write(tmp_path, test_mesh=SOURCE)
    run = run_pytest(tmp_path, f"--fsdp-impl={adapter}", "-k", "test_batches")
    assert list(run.statuses.values()) == ["passed"] * 2, run.output
