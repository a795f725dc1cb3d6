"""parallel: experts that are dealt out among the ranks, and sharded on a mesh of their own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from fsdp_conformance.harness import (
    Axis,
    Capability,
    Effect,
    Recipe,
    Trial,
    World,
    momentum,
    world_size,
)
from fsdp_conformance.models.divided import Mixture
from fsdp_conformance.suites._cases import HALF, LOW_WIDE, Arguments, cases, optional
from fsdp_conformance.suites._gradients import (
    LOCAL,
    NORMS,
    SYNC,
    first_pass,
    train_accumulating,
    train_clipping,
)
from fsdp_conformance.suites._meshes import MESH, RESUMING, assert_moves_over, on_mesh
from fsdp_conformance.suites._racing import assert_no_race
from fsdp_conformance.suites._training import train_by

EXPERT = [Capability.EXPERT_PARALLEL, *MESH]
pytestmark = world_size(4)


def dealt_recipe(
    world: World, ranks: int = 2, replicas: int | None = None, used: int = 4, **more: Any
) -> Recipe:
    """The experts are dealt out among so many `ranks`."""
    layout = on_mesh(world, replicas, expert=ranks)
    model = partial(Mixture, layout["mesh"].get_group(Axis.EXPERT.value), used)
    return world.recipe(model, Mixture.UNITS, experts=Mixture.EXPERTS, **layout, **more)


def dealt_trial(world: World, used: int = 4, **more: Any) -> Trial:
    recipe = dealt_recipe(world, used=used, **more)

    def with_all_experts() -> nn.Module:
        model: Any = recipe.model()
        for block in model.blocks:
            block.group = None
        return cast(nn.Module, model)

    return world.trial(recipe, reference=with_all_experts)


@optional("parallel.experts", needs=EXPERT)
@cases("ranks", two_shards=2, one_shard=4)
@cases("used", uneven=4, empty=1)
def test_experts(fsdp_world: World, ranks: int, used: int) -> None:
    """An expert's gradient must be the sum over the tokens of all data-parallel ranks, divided by
    the number of those ranks, however few of them share the expert. That must hold where ranks get
    different numbers of tokens, or none."""
    dealt_trial(fsdp_world, used, ranks=ranks).train(2)


@optional(
    "parallel.experts_divided", needs=[*EXPERT, Capability.LOCAL_PARAMETERS], effect=Effect.WASTE
)
def test_divided(fsdp_world: World) -> None:
    """At rest, all ranks together must hold the experts once, with at most half as much again for
    padding."""
    trial = dealt_trial(fsdp_world)

    for path in Mixture.EXPERTS:
        whole = sum(each.numel() for each in trial.reference.model.get_submodule(path).parameters())
        mine = sum(each.numel() for each in trial.sharded.local_parameters(path))
        held = sum(fsdp_world.gather(mine)) / whole
        assert 1 <= held <= 1.5, f"the ranks hold {held:.2f}× the experts of {path!r}"


@optional("parallel.experts_options", needs=EXPERT)
@cases("options", bf16={"precision": LOW_WIDE}, fp16={"precision": HALF}, replicas={"replicas": 2})
def test_options(fsdp_world: World, options: Arguments) -> None:
    """Experts must get the same divisor under mixed precision, and with replicas."""
    trial = dealt_trial(fsdp_world, **options)
    train_by(trial, trial.forward)


@optional("parallel.experts_accumulation", needs=EXPERT, uses=first_pass)
@cases("first", synced=SYNC, no_sync=LOCAL)
def test_accumulation(fsdp_world: World, first: bool) -> None:
    """Experts' gradients must add up with and without `no_sync`."""
    train_accumulating(dealt_trial(fsdp_world), first, SYNC)


@optional("parallel.experts_one_shard", needs=[*EXPERT, Capability.MIXED_PRECISION])
def test_one_shard(fsdp_world: World) -> None:
    """Where a single rank has an expert, its gradient must be divided once in fp16 too.

    Libraries divide in two steps there, to keep sums in range."""
    trial = dealt_trial(fsdp_world, ranks=4, precision=HALF)
    train_by(trial, trial.forward)


@optional("parallel.experts_dimension", needs=[*EXPERT, Capability.SHARD_DIMENSIONS])
def test_dimension(fsdp_world: World) -> None:
    """Experts must train when each of them is cut, along the parameters' second dimension."""
    names = [f"{path}.{name}" for path in Mixture.EXPERTS for name in ("up", "down")]
    dealt_trial(fsdp_world, shard_dimensions=dict.fromkeys(names, 1)).train(2)


@optional("parallel.experts_clip", needs=[*EXPERT, Capability.CLIP])
@cases("norm", l2=NORMS["l2"], inf=NORMS["inf"])
def test_clip(fsdp_world: World, norm: float) -> None:
    """The norm for clipping must count every expert, and every other parameter, once."""
    train_clipping(dealt_trial(fsdp_world), norm)


@optional("parallel.experts_streams", needs=EXPERT)
def test_streams(fsdp_world: World) -> None:
    """Training and accumulation with experts must be free of races."""
    world = fsdp_world
    batch = [each.to(world.device) for each in Mixture().batch(world.generator())]

    def run() -> Callable[[], dict[str, Tensor]]:
        sharded = world.shard(dealt_recipe(world))
        for passes in (1, 2):
            for _ in range(passes):
                sharded.backward(sharded.forward(*batch).square().mean())
            sharded.step()
            sharded.zero_grad()
        return sharded.full_state

    assert_no_race(world, run)


@optional("parallel.experts_checkpoint", needs=[*EXPERT, *RESUMING], effect=Effect.LOST_STATE)
@cases("course", wider=(2, 4), to_undealt=(2, 1), from_undealt=(1, 2))
def test_checkpoint(fsdp_world: World, tmp_path: Path, course: tuple[int, int]) -> None:
    """A sharded checkpoint must hold every expert, and load where they are dealt out among more
    ranks or fewer. Training must go on as if it had never stopped."""
    saving, loading = (
        partial(dealt_trial, fsdp_world, ranks=n, optimizer=momentum) for n in course
    )
    assert_moves_over(fsdp_world, saving(), loading, tmp_path)
