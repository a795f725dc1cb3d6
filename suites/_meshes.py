"""Lay the ranks out for a divided model, and carry its checkpoints from one trial to another."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable
from pathlib import Path

from fsdp_conformance.harness import Axis, Capability, Trial, World
from fsdp_conformance.suites._cases import Arguments
from fsdp_conformance.suites._saving import (
    Progress,
    advance,
    assert_goes_on,
    assert_loaded,
    progress_on_rank0,
)

MESH = [Capability.MESH]
SUBMESH = [Capability.MESH, Capability.SUBGROUP]
"""What a recipe needs whose data-parallel ranks are only a part of its mesh."""
RESUMING = [Capability.SHARDED_CHECKPOINT, Capability.RESHARD_WORLD]


def on_mesh(world: World, replicas: int | None = None, **sizes: int) -> Arguments:
    """Collective: a recipe's `mesh`, `group` and `replicas`. `Axis.SHARD` gets the other ranks."""
    sizes |= {Axis.REPLICATE.value: replicas} if replicas else {}
    sizes[Axis.SHARD.value] = world.size // math.prod(sizes.values())
    mesh = world.mesh(**{axis.value: sizes[axis] for axis in Axis if axis in sizes})
    others = [axis.value for axis in (Axis.PIPELINE, Axis.TENSOR) if axis in sizes]
    if not others:
        return {"mesh": mesh, "replicas": replicas}
    places = [(mesh.mesh_dim_names or ()).index(axis) for axis in others]
    last = mesh.mesh.movedim(places, list(range(len(others))))
    partition = last.reshape(math.prod(sizes[axis] for axis in others), -1).tolist()
    return {"mesh": mesh, "replicas": replicas, "group": world.subgroup(partition)}


def assert_moves_over(
    world: World, saved: Trial, loading: Callable[[], Trial], folder: Path
) -> None:
    """Collective: train, save, load into a trial that is laid out otherwise, and go on in that."""
    __tracebackhide__ = True
    for _ in range(2):
        advance(saved)
    progress = progress_on_rank0(world, saved)
    saved.sharded.save_shards(folder, optimizer=True)
    _assert_restores(loading(), folder, progress)


def assert_saves_meanwhile(world: World, new_trial: Callable[[], Trial], folder: Path) -> None:
    """Collective: train on while checkpoints are written, and go on from each in a new trial.

    There are two, since the first may make all ranks wait for each other."""
    __tracebackhide__ = True
    trial = new_trial()
    advance(trial)
    saved = {}
    for path in (folder / "first", folder / "second"):
        saved[path] = copy.deepcopy(progress_on_rank0(world, trial))
        trial.backward(trial.forward())
        time.sleep(0.2 * (world.rank == world.size - 1))
        wait = trial.sharded.start_saving(path, optimizer=True)
        trial.step()
        trial.zero_grad()
        advance(trial)
        wait()
    trial.check_state()
    for path, progress in saved.items():
        _assert_restores(new_trial(), path, progress)


def _assert_restores(trial: Trial, folder: Path, progress: Progress) -> None:
    __tracebackhide__ = True
    trial.sharded.load_shards(folder, optimizer=True)
    assert_loaded(trial, progress)
    assert_goes_on(trial)
