"""comm: a step must move no more than it has to.

Bytes are bounded and calls are not counted, since libraries bucket differently.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch

from fsdp_conformance.harness import (
    Capability,
    Collective,
    Effect,
    Level,
    Precision,
    Prefetch,
    Profile,
    Strategy,
    World,
    clause,
    min_world_size,
    record_collectives,
    world_size,
)
from fsdp_conformance.models.stack import Recomputed, Stack
from fsdp_conformance.suites._cases import Arguments, cases, dtypes
from fsdp_conformance.suites._traffic import DEPTH, Kind, Run, assert_moves, model_bytes
from fsdp_conformance.suites._wire import WEIGHTS

pytestmark = min_world_size(2)


@clause("comm.full", Level.CORE)
def test_full(fsdp_world: World) -> None:
    """A step must gather from P to 2 P, once for forward and once for backward, and must reduce
    P."""
    wire = Run(fsdp_world).step()
    fsdp_world.record("collectives", [(each.op, each.nbytes) for each in wire])

    assert_moves(fsdp_world, wire, gathered=(1, 2), reduced=(1, 1))


@clause("comm.options", Level.OPTIONAL)
@cases(
    "options",
    offload={"cpu_offload": True},
    prefetch_off={"prefetch": Prefetch.OFF},
    prefetch_backward={"prefetch": Prefetch.BACKWARD},
    prefetch_forward={"prefetch": Prefetch.FORWARD},
)
def test_options(fsdp_world: World, options: Arguments) -> None:
    """Offload and prefetching must not add to the bytes of a step."""
    assert_moves(fsdp_world, Run(fsdp_world, **options).step(), gathered=(1, 2), reduced=(1, 1))


@clause("comm.grad_op", Level.OPTIONAL, needs=[Capability.SHARD_GRAD_OP])
def test_grad_op(fsdp_world: World) -> None:
    """Without resharding after forward, a step must gather P and reduce P."""
    assert_moves(
        fsdp_world,
        Run(fsdp_world, strategy=Strategy.GRAD_OP).step(),
        gathered=(1, 1),
        reduced=(1, 1),
    )


@clause("comm.no_shard", Level.OPTIONAL, needs=[Capability.NO_SHARD])
def test_no_shard(fsdp_world: World) -> None:
    """Without sharding a step must gather nothing, and must all-reduce the gradients once."""
    assert_moves(
        fsdp_world, Run(fsdp_world, strategy=Strategy.NONE).step(), gathered=(0, 0), reduced=(2, 2)
    )


@clause("comm.evaluation", Level.CORE)
def test_evaluation(fsdp_world: World) -> None:
    """A forward without gradients must gather at most P, and must reduce nothing."""
    run = Run(fsdp_world)

    with record_collectives() as wire, torch.no_grad():
        run.model.forward(run.x)

    assert_moves(fsdp_world, wire, gathered=(0, 1), reduced=(0, 0))


@clause("comm.frozen", Level.RECOMMENDED, profile=Profile.FINE_TUNING)
def test_frozen(fsdp_world: World) -> None:
    """Frozen units should not be reduced."""
    wire = Run(fsdp_world, freeze=["1", "2", "3"]).step()

    assert_moves(fsdp_world, wire, gathered=(0, 2), reduced=(2 / DEPTH, 2 / DEPTH))


@clause("comm.checkpointing", Level.RECOMMENDED)
@cases("kind", inside=partial(Stack, checkpointed=True), around=Recomputed)
def test_checkpointing(fsdp_world: World, kind: Kind) -> None:
    """Under activation checkpointing, inside a unit or around it, one gather should serve both the
    recomputation and the backward."""
    assert_moves(fsdp_world, Run(fsdp_world, kind=kind).step(), gathered=(1, 2), reduced=(1, 1))


@clause("comm.no_sync_gathers", Level.OPTIONAL, needs=[Capability.NO_SYNC])
@cases("bound", full=(Strategy.FULL, 2), grad_op=(Strategy.GRAD_OP, 1))
def test_no_sync_gathers(fsdp_world: World, bound: tuple[Strategy, int]) -> None:
    """Under `no_sync` a forward and its backward must gather no more than their strategy allows."""
    strategy, most = bound
    run = Run(fsdp_world, strategy=strategy)

    with run.model.no_sync():
        wire = run.backward()

    assert_moves(fsdp_world, wire, gathered=(0, most))


@clause("comm.no_sync", Level.OPTIONAL, needs=[Capability.NO_SYNC])
@cases("strategy", full=Strategy.FULL, grad_op=Strategy.GRAD_OP, no_shard=Strategy.NONE)
def test_no_sync(fsdp_world: World, strategy: Strategy) -> None:
    """Under `no_sync` nothing may be reduced, and the backward after it must reduce no more than
    a backward by itself does."""
    run = Run(fsdp_world, strategy=strategy)
    reduced = []

    for context in (nullcontext(), run.model.no_sync(), nullcontext()):
        with context:
            reduced.append(sum(c.nbytes for c in run.backward() if c.op in WEIGHTS["reduced"]))

    (alone, silent, last), model = reduced, model_bytes(fsdp_world)
    assert alone >= model, f"a backward must reduce the model's {model} bytes, not {alone}"
    assert silent == 0, f"{silent} bytes are reduced under no_sync"
    assert last <= alone, f"{last} bytes are reduced after no_sync, and {alone} without it"


@clause("comm.dtypes", Level.OPTIONAL, needs=[Capability.MIXED_PRECISION], uses=dtypes)
@cases("reduce", same=None, fp32=torch.float32)
def test_dtypes(fsdp_world: World, reduce: torch.dtype | None) -> None:
    """Under mixed precision, parameters must travel in their low dtype and gradients in the
    reduction's, so that the bytes shrink accordingly."""
    run = Run(fsdp_world, precision=Precision(torch.bfloat16, reduce))
    wire = run.step()

    assert_moves(fsdp_world, wire, gathered=(0.5, 1), reduced=(1, 1) if reduce else (0.5, 0.5))
    expected = {"gathered": "bfloat16", "reduced": "float32" if reduce else "bfloat16"}
    for kind, dtype in expected.items():
        wrong = [
            c for c in wire if c.op in WEIGHTS[kind] and c.numel > run.width and c.dtype != dtype
        ]
        assert not wrong, f"what is {kind} must be {dtype}, unlike {wrong[0]}"


def assert_same_order(world: World, wire: Sequence[Collective]) -> None:
    __tracebackhide__ = True
    mine = [f"{c.op} of {c.numel} {c.dtype}" for c in wire if c.op not in ("send", "recv")]
    first = world.gather(mine)[0]
    assert mine, "a step issued no collective"
    assert mine == first, "this rank's collectives differ from rank 0's"


@clause("comm.same_order", Level.CORE, profile=Profile.TRAINING, effect=Effect.HANG)
def test_same_order(fsdp_world: World) -> None:
    """All ranks must issue a step's collectives in the same order, also across process groups."""
    assert_same_order(fsdp_world, Run(fsdp_world).step())


@clause("comm.hybrid", Level.OPTIONAL, needs=[Capability.HYBRID])
@world_size(4)
def test_hybrid(fsdp_world: World) -> None:
    """Under hybrid sharding all gathering must stay within a replica. Across replicas, a rank must
    exchange only its own shard of the gradients, once, with the ranks that hold the same shard."""
    rank = fsdp_world.rank
    replica, column = (rank - rank % 2, rank - rank % 2 + 1), (rank % 2, rank % 2 + 2)

    wire = Run(fsdp_world, replicas=2).step()

    stray = [each for each in wire if each.ranks not in (replica, column)]
    assert_moves(fsdp_world, stray, gathered=(0, 0), reduced=(0, 0))
    assert_moves(
        fsdp_world, [c for c in wire if c.ranks == replica], gathered=(1, 2), reduced=(1, 1)
    )
    assert_moves(
        fsdp_world, [c for c in wire if c.ranks == column], gathered=(0, 0), reduced=(1, 1)
    )
    assert_same_order(fsdp_world, wire)


@clause(
    "comm.no_replica_sync", Level.OPTIONAL, needs=[Capability.HYBRID, Capability.NO_REPLICA_SYNC]
)
@world_size(4)
def test_no_replica_sync(fsdp_world: World) -> None:
    """While the reduction across replicas is put off, bytes must not cross between them."""
    first = fsdp_world.rank - fsdp_world.rank % 2
    run = Run(fsdp_world, replicas=2)

    with run.model.no_replica_sync():
        wire = run.backward()

    crossing = [each for each in wire if each.ranks != (first, first + 1)]
    assert_moves(fsdp_world, crossing, gathered=(0, 0), reduced=(0, 0))
