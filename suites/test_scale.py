"""scale: large units, many units, long runs and more ranks.

The right values are worked out here, since a reference in float64 would take most of the time.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Precision,
    Profile,
    Strategy,
    World,
    assert_close,
    assert_same_tensors,
    clause,
    momentum,
    world_size,
)
from fsdp_conformance.models.rows import Extent, Rows
from fsdp_conformance.suites._cases import HALF, LOW, Arguments, cases, total
from fsdp_conformance.suites._saving import Checkpoint, each_checkpoint

LARGE, MANY = Extent(elements=600_011), Extent(units=35)
RATE = 0.25


class Run:
    """A sharded `Rows` under plain SGD, and the weights that it must have, in one table."""

    def __init__(self, world: World, extent: Extent, seed: int = 0, **more: Any) -> None:
        self._world, self._extent = world, extent
        recipe = world.recipe(world.seeded(lambda: Rows(extent), seed), extent.paths, **more)
        plain = recipe.model().state_dict()
        self._names, self.weights = list(plain), torch.stack(list(plain.values()))
        self._dtype = (recipe.options.precision or Precision()).param or torch.float32
        self._batches = self._steps = 0
        self.sharded = world.shard(recipe)

    def _inputs(self) -> tuple[Tensor, Tensor]:
        """This rank's, and the gradient that all ranks' give. Both are small integers."""
        world = self._world
        self._batches += 1
        generators = [world.generator(self._batches, rank) for rank in range(world.size)]
        drawn = [
            torch.randint(-2, 3, self._extent.shape, generator=each, dtype=torch.int16)
            for each in generators
        ]
        ranks = 1 if world.adapter.gradient_reduction == "sum" else world.size
        return drawn[world.rank] * ranks, sum(drawn[1:], drawn[0]).float()

    def backward(self) -> Tensor:
        __tracebackhide__ = True
        x, grads = self._inputs()
        given = x.to(self._world.device, self._dtype).requires_grad_()
        self.sharded.backward(total(output := self.sharded.forward(given)))
        used = self.weights.to(self._dtype)
        assert_close(output, used * x, f"wrong output after {self._steps} steps")
        assert_close(given.grad, used, f"wrong input gradient after {self._steps} steps")
        return grads

    def train(self, steps: int = 2, passes: int = 1, sync: bool = True) -> None:
        """Without `sync`, all passes of a step but the last run under `no_sync`."""
        __tracebackhide__ = True
        for _ in range(steps):
            with nullcontext() if sync else self.sharded.no_sync():
                early = [self.backward() for _ in range(passes - 1)]
            grads = sum(early, self.backward())
            self.sharded.step()
            self.sharded.zero_grad()
            self.weights -= RATE * grads
            self._steps += 1
        self.check(self.sharded.full_state())

    def state(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self.weights.clone(), strict=True))

    def check(self, state: Mapping[str, Tensor]) -> None:
        __tracebackhide__ = True
        assert_same_tensors(state, self.state(), f"wrong state after {self._steps} steps")


@clause("scale.sizes", Level.CORE, since="0.2.1")
@cases(
    "extent",
    large=LARGE,
    beyond_25_mib=Extent(units=0, parameters=3, elements=2_200_003),
    many_units=Extent(units=130),
    many_parameters=Extent(parameters=260),
    deep=Extent(units=12, nested=True),
)
def test_sizes(fsdp_world: World, extent: Extent) -> None:
    """Training must be exact in units that are larger than the usual buckets, in over a hundred
    units, with hundreds of parameters in one, and with units that lie a dozen deep."""
    Run(fsdp_world, extent).train()


@clause("scale.long_runs", Level.CORE, since="0.2.1")
@cases("course", steps=(260, 1), passes=(2, 66))
def test_long_runs(fsdp_world: World, course: tuple[int, int]) -> None:
    """Training must stay exact over hundreds of steps, and over dozens of backward passes in
    one."""
    Run(fsdp_world, Extent()).train(*course)


@clause("scale.options", Level.OPTIONAL, since="0.2.1")
@cases(
    "options",
    bf16={"precision": LOW},
    fp16={"precision": HALF},
    offload={"cpu_offload": True},
    grad_op={"strategy": Strategy.GRAD_OP},
)
@cases("extent", large=LARGE, many=MANY)
def test_options(fsdp_world: World, extent: Extent, options: Arguments) -> None:
    """Large units and many units must train exactly under mixed precision and offload too, and
    where units stay gathered."""
    Run(fsdp_world, extent, **options).train()


@clause("scale.no_sync", Level.OPTIONAL, needs=[Capability.NO_SYNC], since="0.2.1")
@cases("course", large=(LARGE, 2), many=(MANY, 2), long=(Extent(), 66))
def test_no_sync(fsdp_world: World, course: tuple[Extent, int]) -> None:
    """Under `no_sync`, gradients must add up exactly in large units, in many units, and over dozens
    of passes."""
    extent, passes = course
    Run(fsdp_world, extent).train(1, passes, sync=False)


@clause("scale.ranks", Level.CORE, since="0.2.1")
@world_size(3, 8)
def test_ranks(fsdp_world: World) -> None:
    """Training must be exact on three ranks and on eight.

    A run that has too few devices for eight is complete all the same."""
    Run(fsdp_world, Extent(units=2, parameters=2, elements=43)).train()


@clause("scale.ranks_options", Level.OPTIONAL, since="0.2.1")
@world_size(8)
@cases(
    "options",
    fp16={"precision": HALF},
    offload={"cpu_offload": True},
    two_by_four={"replicas": 2},
    four_by_two={"replicas": 4, "precision": HALF},
)
def test_ranks_options(fsdp_world: World, options: Arguments) -> None:
    """On eight ranks, training must be exact in fp16, under offload, and with more replicas than
    shards or fewer."""
    Run(fsdp_world, Extent(units=2, parameters=2, elements=43), **options).train()


@clause(
    "scale.checkpoints",
    Level.OPTIONAL,
    profile=Profile.CHECKPOINTING,
    effect=Effect.LOST_STATE,
    since="0.2.1",
)
@each_checkpoint
@cases("extent", large=LARGE, many=Extent(units=12, parameters=12))
def test_checkpoints(
    fsdp_world: World, tmp_path: Path, extent: Extent, checkpoint: Checkpoint
) -> None:
    """A checkpoint, whole or sharded, must restore large units, and units and parameters whose
    numbers begin alike, each with its own momentum."""
    world = fsdp_world
    world.require(*checkpoint.needs)
    saved, loaded = (Run(world, extent, seed, optimizer=momentum) for seed in (0, 1))
    saved.backward()
    saved.sharded.step()
    saved.sharded.zero_grad()

    checkpoint.save(saved.sharded, tmp_path)
    checkpoint.load(loaded.sharded, tmp_path)

    for each in (saved.sharded, loaded.sharded):
        each.backward(total(each.forward(torch.ones(extent.shape, device=world.device))))
        each.step()
    found, expected = (each.sharded.full_state() for each in (loaded, saved))
    assert_same_tensors(found, expected, "resuming differs from never stopping")


@clause("scale.extremes", Level.OPTIONAL, since="0.2.1", extended=True)
@cases(
    "course",
    huge=(Extent(units=0, elements=2**25 + 35), 1),
    units=(Extent(units=1030), 2),
    steps=(Extent(), 4100),
)
def test_extremes(fsdp_world: World, course: tuple[Extent, int]) -> None:
    """Training must be exact with more elements in a parameter than fp32 counts, with over a
    thousand units, and over thousands of steps."""
    extent, steps = course
    Run(fsdp_world, extent).train(steps)
