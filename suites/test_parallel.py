"""parallel: divided sequences, other layouts of shards, and saving while training goes on."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsdp_conformance.harness import (
    Axis,
    Capability,
    Effect,
    Split,
    TensorParallel,
    Trial,
    World,
    adam,
    assert_close,
    default_loss,
    min_world_size,
    record_collectives,
    world_size,
)
from fsdp_conformance.models import Nested
from fsdp_conformance.models.divided import LongContext
from fsdp_conformance.suites._cases import LOW_WIDE, Arguments, cases, optional, total, when
from fsdp_conformance.suites._footprint import Footprint, Phase
from fsdp_conformance.suites._meshes import (
    MESH,
    SUBMESH,
    assert_moves_over,
    assert_saves_meanwhile,
    on_mesh,
)
from fsdp_conformance.suites._traffic import Run, assert_moves
from fsdp_conformance.suites._training import end_step, train_by


def pass_over_context(world: World, trial: Trial, step: int) -> None:
    """Collective: forward and backward. The plain models see the whole sequence, and take their
    loss from this rank's positions."""
    __tracebackhide__ = True
    mesh, model = trial.recipe.mesh, LongContext()
    assert mesh is not None
    sequence = mesh.get_local_rank(Axis.SHARD.value)
    batch = model.batch(world.generator(step, sequence))
    with trial.sharded.split_context(*trial.baseline.place(batch)) as (words, positions):
        output = trial.sharded.forward(words, positions)
        trial.sharded.backward(default_loss(output) * trial.loss_factor)
    mine = positions[0].cpu()
    is_split = trial.recipe.tensor_parallel
    place = sequence, mesh.get_local_rank(Axis.TENSOR.value) if is_split else 0
    parts = [part for other, part in world.gather((place, mine)) if other == place]
    assert_close(torch.cat(parts).sort().values, batch[1][0], "each position must be on one rank")
    plain = [side.model(*side.place(batch))[:, mine] for side in (trial.reference, trial.baseline)]
    trial.check([output, *plain], "output")
    trial.backward_reference([default_loss(each) * trial.loss_factor for each in plain])


PROJECTIONS = TensorParallel({f"{block}.project": Split.HEAD for block in LongContext.UNITS})


@optional(
    "parallel.context",
    needs=[Capability.CONTEXT_PARALLEL, *MESH],
    uses=lambda course, **_: SUBMESH * ("tensor" in course[0]),
)
@world_size(4)
@cases(
    "course",
    halves=({"context": 2}, None, None),
    quarters=({"context": 4}, None, None),
    halves_bf16=({"context": 2}, LOW_WIDE, None),
    split_layers=({"context": 2, "tensor": 2}, None, PROJECTIONS),
)
def test_context(fsdp_world: World, course: tuple[Any, ...]) -> None:
    """With each sequence divided among ranks, causal attention must span all of it, and gradients
    must be averaged over the ranks of all its parts as well as over the batches. That must hold
    beside tensor parallelism too."""
    world, (sizes, precision, plan) = fsdp_world, course
    more = {"context_parallel": True, "precision": precision, "tensor_parallel": plan}
    recipe = world.recipe(LongContext, LongContext.UNITS, **on_mesh(world, **sizes), **more)
    trial = world.trial(recipe)

    for step in range(2):
        pass_over_context(world, trial, step)
        end_step(trial)

    trial.check_state()


class Wide(nn.Sequential):
    """Each weight has an odd number of rows, and columns that divide among the ranks."""

    UNITS = ("1",)
    COLUMNS = ("0.weight", "1.weight")

    def __init__(self, ranks: int) -> None:
        first = nn.Linear(3 * ranks, 5 * ranks)
        super().__init__(first, nn.Linear(5 * ranks, 7), nn.Tanh())
        self.width = 3 * ranks

    def batch(self, generator: torch.Generator) -> tuple[torch.Tensor]:
        return (torch.randn(3, self.width, generator=generator),)


def cut_trial(world: World, dimension: int = 1, **more: Any) -> Trial:
    cuts = dict.fromkeys(Wide.COLUMNS if dimension else (), dimension)
    model = partial(Wide, world.size)
    return world.trial(world.recipe(model, Wide.UNITS, shard_dimensions=cuts, **more))


@optional(
    "parallel.shard_dimension", needs=[Capability.SHARD_DIMENSIONS, Capability.LOCAL_PARAMETERS]
)
@min_world_size(2)
@cases("options", plain={}, bf16={"precision": LOW_WIDE})
def test_shard_dimension(fsdp_world: World, options: Arguments) -> None:
    """A weight that is cut along its second dimension must train correctly, and each rank must hold
    just its run of the columns."""
    world = fsdp_world
    trial = cut_trial(world, **options)

    train_by(trial, trial.forward)

    state = trial.check_state()
    for unit, name in zip(("", *Wide.UNITS), Wide.COLUMNS, strict=True):
        columns = state[name].chunk(world.size, 1)[world.rank]
        assert_close(trial.sharded.local_parameters(unit)[0], columns, f"the shard of {name}")


@optional(
    "parallel.shard_dimension_checkpoint",
    needs=[Capability.SHARD_DIMENSIONS, Capability.SHARDED_CHECKPOINT],
    effect=Effect.LOST_STATE,
)
@min_world_size(2)
@cases("course", to_rows=(1, 0), from_rows=(0, 1))
def test_dimension_checkpoint(fsdp_world: World, tmp_path: Path, course: tuple[int, int]) -> None:
    """A sharded checkpoint must load where the weights are cut along another dimension."""
    saving, loading = (partial(cut_trial, fsdp_world, each, optimizer=adam) for each in course)
    assert_moves_over(fsdp_world, saving(), loading, tmp_path)


@optional("parallel.partial_reshard", needs=[Capability.PARTIAL_RESHARD])
@world_size(4)
@cases("options", plain={}, bf16={"precision": LOW_WIDE})
def test_partial_reshard(fsdp_world: World, options: Arguments) -> None:
    """Units that stay divided among fewer ranks after forward must train correctly, with each
    step's new weights."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, reshard_to=2, **options))
    train_by(trial, trial.forward, steps=3)


@optional("parallel.partial_reshard_bytes", needs=[Capability.PARTIAL_RESHARD], effect=Effect.WASTE)
@world_size(4)
def test_partial_reshard_bytes(fsdp_world: World) -> None:
    """With `reshard_to` S, backward must gather only within runs of S ranks. A rank may hold U / S
    more for each layer, from forward until backward."""
    world = fsdp_world
    run = Run(world, reshard_to=2)
    loss = total(run.model.forward(run.x))

    with record_collectives() as wire:
        run.model.backward(loss)

    far = [each for each in wire if len({rank // 2 for rank in each.ranks}) > 1]
    assert_moves(world, far, gathered=(0, 0.2), reduced=(1, 1))
    footprint = Footprint(world, reshard_to=2)
    footprint.assert_holds(Phase.AFTER_FORWARD, 1 + 2)
    footprint.assert_holds(Phase.AFTER_BACKWARD, 2)


@optional(
    "parallel.async_save",
    needs=[Capability.ASYNC_SAVE, Capability.SHARDED_CHECKPOINT],
    uses=when(Capability.MESH, options=None),
    effect=Effect.LOST_STATE,
)
@min_world_size(2)
@cases("options", plain={}, offload={"cpu_offload": True}, mesh=None)
def test_async_save(fsdp_world: World, tmp_path: Path, options: Arguments | None) -> None:
    """A checkpoint that is written while training goes on must hold the weights and the optimizer's
    state of the moment when it was begun, and must not disturb the training.

    The last rank begins late, so that the others take their next step before anything is written.
    Offloaded shards are already where a copy to the CPU would put them."""
    options = on_mesh(fsdp_world) if options is None else options
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, optimizer=adam, **options)
    assert_saves_meanwhile(fsdp_world, partial(fsdp_world.trial, recipe), tmp_path)
