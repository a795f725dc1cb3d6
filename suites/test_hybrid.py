"""hybrid: sharding within groups of ranks, and replicating across them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from fsdp_conformance.harness import (
    Capability,
    Level,
    OptimizerFactory,
    Precision,
    Strategy,
    Trial,
    World,
    adam,
    assert_close,
    assert_same_tensors,
    clause,
    min_world_size,
    pairwise,
    sgd,
    world_size,
)
from fsdp_conformance.models import Nested
from fsdp_conformance.models.gains import Gain, TwoGains
from fsdp_conformance.suites._cases import OFFLOADS, Arguments, cases, total
from fsdp_conformance.suites._checks import copies, require_ranks_differ, shards, weights
from fsdp_conformance.suites._gradients import (
    LOCAL,
    NORMS,
    PRECISIONS,
    SYNC,
    accumulate,
    assert_gains,
    first_pass,
    lopsided,
    odd_number,
    train_accumulating,
    train_clipping,
)
from fsdp_conformance.suites._saving import assert_goes_on
from fsdp_conformance.suites._units import owned

HYBRID = Capability.HYBRID
SHARDING = {"full": Strategy.FULL, "grad-op": Strategy.GRAD_OP}
each_strategy = cases("strategy", **SHARDING)


def two_by_two(world: World, **options: Any) -> Trial:
    return world.trial(world.recipe(Nested, Nested.UNITS, replicas=2, **options))


@clause("hybrid.two_by_two", Level.OPTIONAL, needs=[HYBRID])
@world_size(4)
@pairwise(
    strategy=SHARDING,
    precision={"fp32": None, "fp16": Precision(torch.float16), **PRECISIONS},
    offload=OFFLOADS,
    optimizer={"sgd": sgd, "adam": adam},
)
def test_two_by_two(
    fsdp_world: World,
    strategy: Strategy,
    precision: Precision | None,
    offload: bool,
    optimizer: OptimizerFactory,
) -> None:
    """With 2 replicas of 2 shards, gradients must be averaged over all four ranks, and the model
    must train correctly."""
    options: Arguments = {"strategy": strategy, "precision": precision, "cpu_offload": offload}

    two_by_two(fsdp_world, optimizer=optimizer, **options).train(2)


@clause("hybrid.one_replica", Level.OPTIONAL, needs=[HYBRID])
@min_world_size(2)
@each_strategy
def test_one_replica(fsdp_world: World, strategy: Strategy) -> None:
    """With 1 replica of N shards the model must train correctly, as under plain sharding."""
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, replicas=1, strategy=strategy)

    fsdp_world.trial(recipe).train()


@clause("hybrid.one_shard", Level.OPTIONAL, needs=[HYBRID])
@min_world_size(2)
@each_strategy
def test_one_shard(fsdp_world: World, strategy: Strategy) -> None:
    """With N replicas of 1 shard, gradients must still be averaged over all ranks, and the model
    must train correctly."""
    options: Arguments = {"replicas": fsdp_world.size, "strategy": strategy}
    trial = fsdp_world.trial(fsdp_world.recipe(Gain, **options))

    trial.backward(trial.forward(odd_number(fsdp_world)), loss=total)

    trial.check_grads()
    fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, **options)).train()


@clause(
    "hybrid.reduction_dtype",
    Level.OPTIONAL,
    needs=[HYBRID, Capability.MIXED_PRECISION, Capability.REDUCE_DTYPE],
)
@world_size(4)
def test_reduction_dtype(fsdp_world: World) -> None:
    """The reduction's dtype must hold across replicas as well as within them."""
    recipe = fsdp_world.recipe(TwoGains, ["a"], replicas=2, precision=PRECISIONS["bf16+fp32"])
    trial = fsdp_world.trial(recipe)

    trial.backward(trial.forward(lopsided(fsdp_world)), loss=total)

    assert_gains(trial, (2048 + 2) / 4, "the mean is not that of fp32")


@clause("hybrid.layout", Level.OPTIONAL, needs=[HYBRID, Capability.LOCAL_PARAMETERS])
@world_size(4)
def test_layout(fsdp_world: World) -> None:
    """Each run of S ranks must hold each element of a unit exactly once, and after training the
    replicas' shards must be exactly equal."""
    trial = two_by_two(fsdp_world, optimizer=adam)

    trial.train(2)

    whole = weights(trial)
    for unit in ("", *Nested.UNITS):
        mine = torch.cat(
            [each.flatten() for each in copies(shards(trial.sharded, [unit])).values()]
        )
        ranks = fsdp_world.gather(mine)
        assert_close(
            torch.cat(ranks[2:]), torch.cat(ranks[:2]), f"the replicas' shards of {unit!r}"
        )
        values = torch.cat([each.flatten() for each in owned(whole, unit, Nested.UNITS).values()])
        held = torch.cat(ranks[:2])
        what = f"ranks 0 and 1 must hold each value of unit {unit!r} once"
        assert_close(held[torch.isin(held, values)].sort().values, values.sort().values, what)


@clause("hybrid.accumulation", Level.OPTIONAL, needs=[HYBRID], uses=first_pass)
@world_size(4)
@cases("first", synced=SYNC, no_sync=LOCAL)
def test_accumulation(fsdp_world: World, first: bool) -> None:
    """Under hybrid sharding, gradients must add up with and without `no_sync`."""
    train_accumulating(two_by_two(fsdp_world), first, SYNC)


@clause("hybrid.no_replica_sync", Level.OPTIONAL, needs=[HYBRID, Capability.NO_REPLICA_SYNC])
@world_size(4)
@cases("precision", **PRECISIONS)
def test_no_replica_sync(fsdp_world: World, precision: Precision | None) -> None:
    """Gradients whose reduction across replicas was put off must be part of the next one."""
    trial = two_by_two(fsdp_world, precision=precision)

    for _ in range(2):
        with trial.sharded.no_replica_sync():
            accumulate(trial, SYNC, SYNC)
        accumulate(trial, SYNC)
        trial.finish_step()
    trial.check_state()


@clause("hybrid.changing_parameters", Level.RECOMMENDED, needs=[HYBRID, Capability.NO_REPLICA_SYNC])
@world_size(2, 4)
@cases("uses", other=("a", "b"), more=("a", "ab"), fewer=("ab", "b"))
def test_changing_parameters(fsdp_world: World, uses: tuple[str, str]) -> None:
    """While the reduction across replicas is put off, backward passes may use different parameters
    of a unit. Each parameter must get its own gradient."""
    trial = fsdp_world.trial(fsdp_world.recipe(TwoGains, replicas=2))
    x = odd_number(fsdp_world)

    with trial.sharded.no_replica_sync():
        trial.backward(trial.forward(x, uses[0]), loss=total)
    trial.backward(trial.forward(10 * x, uses[1]), loss=total)

    trial.check_grads()


@clause("hybrid.clip", Level.OPTIONAL, needs=[HYBRID, Capability.CLIP])
@world_size(4)
@cases("norm", **NORMS)
def test_clip(fsdp_world: World, norm: float) -> None:
    """Under hybrid sharding the norm for clipping must count each element once, and not once for
    each replica."""
    train_clipping(two_by_two(fsdp_world), norm)


@clause("hybrid.sync", Level.OPTIONAL, needs=[HYBRID, Capability.SYNC_MODULE_STATES])
@world_size(4)
def test_sync(fsdp_world: World) -> None:
    """`sync_module_states` must bring rank 0's state to all replicas, not only to its own."""
    world = fsdp_world
    own = world.seeded(Nested, offset=world.rank)
    require_ranks_differ(world, own().state_dict(), "the models")
    recipe = world.recipe(own, Nested.UNITS, replicas=2, sync_module_states=True)

    trial = world.trial(recipe, reference=Nested)

    trial.check_state()
    trial.train(1)


@clause("hybrid.checkpoint", Level.OPTIONAL, needs=[HYBRID, Capability.SHARDED_CHECKPOINT])
@world_size(4)
def test_checkpoint(fsdp_world: World, tmp_path: Path) -> None:
    """A sharded checkpoint must restore exactly the weights of every replica, and training must go
    on as if it had never stopped."""
    world = fsdp_world
    trial = two_by_two(world, optimizer=adam)
    trial.train(2)
    saved = trial.sharded.full_state()
    trial.sharded.save_shards(tmp_path, optimizer=True)

    trial.sharded = world.shard(trial.recipe)
    trial.sharded.load_shards(tmp_path, optimizer=True)

    assert_same_tensors(trial.sharded.full_state(), saved, "wrong state after loading")
    assert_goes_on(trial)
