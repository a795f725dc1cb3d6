"""parallel: sharding the parts of layers that tensor parallelism has split."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_conformance.harness import (
    Axis,
    Capability,
    Effect,
    Split,
    Strategy,
    TensorParallel,
    Trial,
    World,
    momentum,
    precondition,
    probe_forward,
    world_size,
)
from fsdp_conformance.models.divided import Language
from fsdp_conformance.suites._cases import LOW_WIDE, ROOT, Arguments, cases, optional
from fsdp_conformance.suites._footprint import Footprint
from fsdp_conformance.suites._gradients import (
    LOCAL,
    NORMS,
    SYNC,
    first_pass,
    train_accumulating,
    train_clipping,
)
from fsdp_conformance.suites._meshes import (
    RESUMING,
    SUBMESH,
    assert_moves_over,
    assert_saves_meanwhile,
    on_mesh,
)
from fsdp_conformance.suites._racing import DEPTH as RACED_DEPTH
from fsdp_conformance.suites._racing import Loop, assert_race_free
from fsdp_conformance.suites._saving import assert_identical, reseeded
from fsdp_conformance.suites._traffic import DEPTH, Run, assert_moves
from fsdp_conformance.suites._training import evaluate, parameters_of, train_by

TENSOR = [Capability.TENSOR_PARALLEL, *SUBMESH]

SPLITS = {
    "embedding": Split.VOCABULARY,
    **{f"{block}.norm": Split.NORM for block in Language.UNITS},
    **{f"{block}.up": Split.COLUMNS for block in Language.UNITS},
    **{f"{block}.down": Split.ROWS for block in Language.UNITS},
    "norm": Split.NORM,
    "head": Split.HEAD,
}
FEATURES, SEQUENCE = TensorParallel(SPLITS), TensorParallel(SPLITS, sequence=True)
UNEVEN = partial(Language, odd=True)

each_plan = cases("plan", features=FEATURES, sequence=SEQUENCE)


def split_trial(
    world: World,
    model: Callable[[], nn.Module] = Language,
    plan: TensorParallel = FEATURES,
    tensor: int = 2,
    replicas: int | None = None,
    **more: Any,
) -> Trial:
    arguments = {"units": Language.UNITS, **on_mesh(world, replicas, tensor=tensor), **more}
    return world.trial(world.recipe(model, tensor_parallel=plan, **arguments))


def split_stack(world: World, depth: int) -> Arguments:
    """Columns and rows by turns."""
    splits = {str(index): (Split.COLUMNS, Split.ROWS)[index % 2] for index in range(depth)}
    splits |= {str(depth - 1): Split.HEAD} if depth % 2 else {}
    return {"tensor_parallel": TensorParallel(splits), **on_mesh(world, tensor=2)}


@optional("parallel.tensor", needs=TENSOR)
@world_size(4)
@each_plan
@cases(
    "model",
    even=Language,
    uneven=UNEVEN,
    empty_shard=partial(Language, hidden=(2, 2)),
    empty_part=partial(Language, hidden=(4, 1)),
    tied=partial(Language, tied=True),
)
def test_tensor(fsdp_world: World, model: Callable[[], nn.Module], plan: TensorParallel) -> None:
    """With layers split over 2 ranks and those parts sharded over 2 more, a model must train
    correctly, also where parts or shards are uneven or empty, and where its head is tied to its
    embedding. A norm's gradient must be whole on every rank, with and without sequence
    parallelism."""
    split_trial(fsdp_world, model, plan).train(2)


@optional(
    "parallel.tensor_sequence", needs=[*TENSOR, Capability.SEQUENCE_PARALLEL], effect=Effect.WASTE
)
@world_size(4)
def test_sequence(fsdp_world: World) -> None:
    """Under sequence parallelism, a norm must get only this rank's part of the positions."""
    world, lengths = fsdp_world, set()

    def note_lengths(model: Language) -> None:
        plain = model.norm.forward

        def forward(x: Tensor) -> Tensor:
            lengths.add((x.to_local() if isinstance(x, DTensor) else x).shape[1])
            return plain(x)

        probe_forward(model.norm, forward)

    layout = {"tensor_parallel": SEQUENCE, **on_mesh(world, tensor=2)}
    trial = world.trial(world.recipe(Language, Language.UNITS, **layout), prepare=note_lengths)

    trial.forward()

    assert lengths == {2}, f"the norm must get 2 of the 4 positions, and gets {lengths}"


@optional("parallel.tensor_options", needs=TENSOR)
@world_size(4)
@cases(
    "options",
    bf16={"precision": LOW_WIDE},
    grad_op={"strategy": Strategy.GRAD_OP},
    offload={"cpu_offload": True},
)
def test_options(fsdp_world: World, options: Arguments) -> None:
    """With split layers, training and evaluation must be right under mixed precision, without
    resharding after forward, and with offload."""
    trial = split_trial(fsdp_world, **options)

    train_by(trial, trial.forward)

    evaluate(trial)


@optional(
    "parallel.tensor_accumulation", needs=TENSOR, uses=lambda course, **_: first_pass(course[0])
)
@world_size(4)
@cases("course", synced=(SYNC, FEATURES), no_sync=(LOCAL, SEQUENCE))
def test_accumulation(fsdp_world: World, course: tuple[bool, TensorParallel]) -> None:
    """With split layers, gradients must add up with and without `no_sync`."""
    first, plan = course
    train_accumulating(split_trial(fsdp_world, plan=plan), first, SYNC)


@optional("parallel.tensor_joined", needs=[*TENSOR, Capability.JOINED_UNITS])
@world_size(4)
def test_joined(fsdp_world: World) -> None:
    """A norm and a split head must train as one unit."""
    joined = ("norm", "head")
    split_trial(fsdp_world, units=(*Language.UNITS, *joined), joined=joined).train(2)


@optional("parallel.tensor_replicas", needs=[*TENSOR, Capability.HYBRID])
@world_size(4, 8)
def test_replicas(fsdp_world: World) -> None:
    """On a mesh of replicas, shards and split layers, gradients must be averaged over the first
    two, and the model must train correctly. On four ranks a replica has one shard."""
    trial = split_trial(fsdp_world, replicas=2)
    train_by(trial, trial.forward)


@optional("parallel.tensor_clip", needs=[*TENSOR, Capability.CLIP])
@world_size(4)
@cases("course", l2=(NORMS["l2"], FEATURES), inf=(NORMS["inf"], FEATURES), l1=(1.0, SEQUENCE))
def test_clip(fsdp_world: World, course: tuple[float, TensorParallel]) -> None:
    """The norm for clipping must span the whole mesh, and count each element once: a split layer's
    parts all count, and a norm's copies count as one."""
    norm, plan = course
    train_clipping(split_trial(fsdp_world, plan=plan), norm)


@optional("parallel.tensor_plain_clip", needs=[*TENSOR, *ROOT, Capability.PLAIN_CLIP])
@world_size(4)
def test_plain_clip(fsdp_world: World) -> None:
    """torch's own clipping, on the root module's parameters, must scale by the norm of all
    gradients where some layers are split and others are not."""
    trial = split_trial(fsdp_world)
    trial.backward(trial.forward())

    norms = [nn.utils.clip_grad_norm_(each, 0.01) for each in parameters_of(trial)]

    precondition(float(norms[1]) > 0.015, "the norm is well above the limit")
    trial.finish_step()
    trial.check_state()


@optional("parallel.tensor_memory", needs=TENSOR, effect=Effect.WASTE)
@world_size(4)
def test_memory(fsdp_world: World) -> None:
    """With layers split over T ranks and sharded over N, the bounds of `memory.peaks` must hold for
    a share of U / (N × T)."""
    Footprint(fsdp_world, plan=partial(split_stack, fsdp_world)).assert_sharded_training()


@optional("parallel.tensor_traffic", needs=TENSOR, effect=Effect.WASTE)
@world_size(4)
def test_traffic(fsdp_world: World) -> None:
    """With layers split over T ranks, a step must gather from P / T to 2 P / T, and reduce P / T.
    Among those T ranks no more may move than 4 activations for each layer."""
    arguments = split_stack(fsdp_world, DEPTH)
    run = Run(fsdp_world, plan=lambda depth: arguments)
    peers = tuple(arguments["mesh"][Axis.TENSOR.value].mesh.tolist())

    wire = run.step()

    sharding = [each for each in wire if each.ranks != peers]
    assert_moves(fsdp_world, sharding, gathered=(0.5, 1), reduced=(0.5, 0.5))
    moved = sum(each.nbytes for each in wire if each.ranks == peers) / (DEPTH * run.x.nbytes)
    assert moved <= 4, f"{moved:.1f} activations for each layer move among the ranks that split it"


@optional("parallel.tensor_streams", needs=TENSOR)
@world_size(4)
def test_streams(fsdp_world: World) -> None:
    """Training and accumulation with split layers must be free of races."""
    assert_race_free(fsdp_world, Loop.backward, width=12, **split_stack(fsdp_world, RACED_DEPTH))


@optional("parallel.tensor_checkpoint", needs=[*TENSOR, *RESUMING], effect=Effect.LOST_STATE)
@world_size(4)
@cases(
    "course",
    to_unsplit=(Language, 2, None),
    from_unsplit=(Language, None, 2),
    uneven_to_wider=(UNEVEN, 2, 4),
    uneven_from_unsplit=(UNEVEN, None, 2),
)
def test_checkpoint(fsdp_world: World, tmp_path: Path, course: tuple[Any, int, int]) -> None:
    """A sharded checkpoint must load on another mesh, with layers split over more ranks or over
    none, and training must go on as if it had never stopped."""
    world, (model, saving, loading) = fsdp_world, course

    def laid_out(factory: Callable[[], nn.Module], tensor: int | None) -> Trial:
        if tensor:
            return split_trial(world, factory, tensor=tensor, optimizer=momentum)
        return world.trial(world.recipe(factory, Language.UNITS, optimizer=momentum))

    other = partial(laid_out, reseeded(world, model), loading)
    assert_moves_over(world, laid_out(model, saving), other, tmp_path)


@optional(
    "parallel.tensor_async_save",
    needs=[*TENSOR, Capability.ASYNC_SAVE, Capability.SHARDED_CHECKPOINT],
    effect=Effect.LOST_STATE,
)
@world_size(4)
def test_async_save(fsdp_world: World, tmp_path: Path) -> None:
    """`parallel.async_save` must hold with split layers too."""
    assert_saves_meanwhile(
        fsdp_world, partial(split_trial, fsdp_world, optimizer=momentum), tmp_path
    )


@optional(
    "parallel.tensor_state_dict",
    needs=[*TENSOR, Capability.STATE_DICT, Capability.LOAD_STATE_DICT],
    effect=Effect.LOST_STATE,
)
@world_size(4)
@cases("model", even=Language, uneven=UNEVEN)
def test_state_dict(fsdp_world: World, model: Callable[[], nn.Module]) -> None:
    """With split layers, a plain model's state must load, and the full state dict must be the plain
    model's."""
    trial = split_trial(fsdp_world, model)
    state = reseeded(fsdp_world, model)().state_dict()

    trial.sharded.load_state_dict(state)

    trial.expect(state)
    trial.train(1)
    assert_identical(trial.sharded.state_dict(), trial.check_state(), "wrong state dict")
