"""Options that each have clauses of their own, taken together where they are known to interfere."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint as recompute
from torch.utils.checkpoint import set_checkpoint_early_stop

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Precision,
    Profile,
    Strategy,
    World,
    adam,
    assert_same_tensors,
    clause,
    pairwise,
    world_size,
)
from fsdp_conformance.models import Nested
from fsdp_conformance.models.scripted import Caller
from fsdp_conformance.models.stateful import Counted
from fsdp_conformance.suites._cases import LOW, LOW_WIDE, Arguments, cases
from fsdp_conformance.suites._checks import assert_device, assert_dtype, copies, weights
from fsdp_conformance.suites._gradients import SYNC, accumulate
from fsdp_conformance.suites._saving import (
    UNITS,
    Checkpoint,
    assert_identical,
    each_checkpoint,
    reseeded,
    resume,
)
from fsdp_conformance.suites._summoning import nested
from fsdp_conformance.suites._training import (
    end_step,
    evaluate,
    frozen,
    partly_frozen_trial,
    train_by,
)


def _widened(module: Any, x: Tensor) -> Any:
    """It uses its input as it comes, and returns at least fp32, as a norm or a residual may."""
    y = module.layer(x.sin().to(module.weight.dtype))
    return y.to(torch.promote_types(y.dtype, torch.float32))


def _block(module: Any, x: Tensor) -> Any:
    return module.b(module.a(x.cos()) + x).tanh()


def _recomputed(module: Any, x: Tensor) -> Any:
    return recompute(_block, module, _widened(module, x), use_reentrant=False)


@clause("train.checkpointing_around", Level.OPTIONAL, profile=Profile.IRREGULAR, since="0.2.1")
@pairwise(
    precision={"fp32": None, "bf16": LOW},
    forwards={"once": 1, "twice": 2},
    freeze={"trainable": (), "frozen-first": ("a",), "frozen-last": ("b",)},
    early_stop={"stopping": True, "whole": False},
)
def test_checkpointing_around(
    fsdp_world: World,
    precision: Precision | None,
    forwards: int,
    freeze: Sequence[str],
    early_stop: bool,
) -> None:
    """A checkpoint around two units and what lies between them must recompute what forward
    computed: where they get inputs of a wider dtype than their own, where one is frozen, where two
    forwards share a backward, and whether or not the recomputation stops early."""
    build = frozen(partial(Caller, _recomputed, _widened), freeze)
    trial = partly_frozen_trial(fsdp_world, build, Caller.UNITS, precision=precision)

    for _ in range(2):
        with set_checkpoint_early_stop(early_stop):
            passes = [trial.forward() for _ in range(forwards)]
        trial.backward(*passes)
        end_step(trial)
    trial.check_state()


@clause("precision.autocast_options", Level.OPTIONAL, needs=[Capability.AUTOCAST], since="0.2.1")
@cases("options", plain={}, bf16={"precision": LOW_WIDE}, offload={"cpu_offload": True})
def test_autocast_options(fsdp_world: World, options: Arguments) -> None:
    """Autocast must go together with activation checkpointing, mixed precision and offload, and
    with an evaluation in the same context, for which it keeps the weights that it has cast."""
    build = partial(Caller, _recomputed, _widened)
    trial = fsdp_world.trial(fsdp_world.recipe(build, Caller.UNITS, **options))

    for _ in range(2):
        with trial.autocast(torch.bfloat16):
            done = trial.forward()
            evaluate(trial)
        trial.backward(done)
        end_step(trial)
    trial.check_state()


def everyday(world: World, **options: Any) -> None:
    """With a frozen unit: accumulation, a step, and an evaluation, twice."""
    __tracebackhide__ = True
    trial = partly_frozen_trial(world, frozen(Nested, ["inner.core"]), Nested.UNITS, **options)
    for passes in (1, 1 if trial.recipe.options.cpu_offload else 2):
        accumulate(trial, *[SYNC] * passes)
        end_step(trial)
        evaluate(trial)
    trial.check_state()


each_further = cases(
    "options",
    bf16={"precision": LOW_WIDE},
    offload={"cpu_offload": True},
    bf16_offload={"precision": LOW, "cpu_offload": True},
    grad_op={"strategy": Strategy.GRAD_OP},
)


@clause("scale.one_rank", Level.OPTIONAL, since="0.2.1")
@world_size(1)
@each_further
def test_one_rank(fsdp_world: World, options: Arguments) -> None:
    """On one rank, where a library takes short cuts, a model with a frozen unit must train and
    evaluate under mixed precision, under offload, and where units stay gathered."""
    everyday(fsdp_world, **options)


@clause("hybrid.options", Level.OPTIONAL, needs=[Capability.HYBRID], since="0.2.1")
@world_size(4)
@each_further
def test_hybrid_options(fsdp_world: World, options: Arguments) -> None:
    """With 2 replicas of 2 shards, a model with a frozen unit must train and evaluate under mixed
    precision, under offload, and where units stay gathered."""
    everyday(fsdp_world, replicas=2, **options)


@clause("state.resume_one_rank", Level.OPTIONAL, effect=Effect.LOST_STATE, since="0.2.1")
@world_size(1)
@each_checkpoint
def test_resume_one_rank(fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint) -> None:
    """A checkpoint, whole or sharded, must restore a model and its optimizer on one rank."""
    resume(fsdp_world, checkpoint, tmp_path, optimizer=adam)


@clause(
    "hybrid.resume",
    Level.OPTIONAL,
    needs=[Capability.HYBRID],
    effect=Effect.LOST_STATE,
    since="0.2.1",
)
@world_size(4)
@each_checkpoint
def test_hybrid_resume(fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint) -> None:
    """A checkpoint, whole or sharded, must restore the optimizer's state in every replica."""
    resume(fsdp_world, checkpoint, tmp_path, optimizer=adam, replicas=2)


@clause("state.resume_wrapped", Level.RECOMMENDED, effect=Effect.LOST_STATE, since="0.2.1")
@each_checkpoint
def test_resume_wrapped(fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint) -> None:
    """A checkpoint, whole or sharded, should restore a model with torch's `checkpoint_wrapper` in
    it, as a unit and inside one, although its parameters have longer names than its state dict."""

    def build() -> nn.Module:
        model = Counted()
        for path in ("inner.entry", "head"):
            model.set_submodule(path, checkpoint_wrapper(model.get_submodule(path)))
        return model

    resume(fsdp_world, checkpoint, tmp_path, build, optimizer=adam)


def _transposed_in_memory(value: Tensor) -> Tensor:
    return value.T.contiguous().T if value.dim() == 2 else value


@clause("state.load_other_tensors", Level.OPTIONAL, effect=Effect.LOST_STATE, since="0.2.1")
@cases("capability", everywhere=Capability.LOAD_STATE_DICT, from_rank0=Capability.BROADCAST_LOAD)
@cases("kind", bf16="bf16", strided="strided", on_device="on-device")
def test_load_other_tensors(fsdp_world: World, kind: str, capability: Capability) -> None:
    """A state whose tensors are in bf16, are not contiguous or lie on the device must be copied
    into the model as it is, which keeps its dtypes and does not share their memory."""
    world = fsdp_world
    world.require(capability)
    trial = world.trial(world.recipe(Counted, UNITS))
    expected = reseeded(world)().bfloat16().float().state_dict()
    change: Any = {
        "bf16": lambda each: each.bfloat16() if each.is_floating_point() else each.clone(),
        "strided": lambda each: _transposed_in_memory(each.clone()),
        "on-device": lambda each: each.to(world.device, copy=True),
    }[kind]
    given = {name: change(each) for name, each in expected.items()}

    if capability == Capability.LOAD_STATE_DICT:
        trial.sharded.load_state_dict(dict(given))
    else:
        trial.sharded.load_from_rank0({} if world.rank else dict(given))
    for each in given.values():
        each.zero_()

    assert_identical(trial.sharded.full_state(), expected, "wrong state after loading")
    trial.expect(expected)
    trial.train(1)


@clause(
    "ignored.options",
    Level.OPTIONAL,
    needs=[Capability.IGNORED_MODULES],
    effect=Effect.WRONG_RESULT,
    since="0.2.1",
)
@cases("options", bf16={"precision": LOW}, offload={"cpu_offload": True})
def test_ignored_options(fsdp_world: World, options: Arguments) -> None:
    """Mixed precision and offload must leave an ignored module's parameters in their dtype and on
    their device, and the model must train."""

    def unit(module: Any, x: Tensor) -> Any:
        return module.layer(x.to(module.weight.dtype))

    recipe = fsdp_world.recipe(lambda: Caller(unit=unit), ["b"], ignored=["a"], **options)
    trial = fsdp_world.trial(recipe, watch=True)

    train_by(trial, trial.forward)

    used = {name: each for name, each in trial.probe.used_parameters().items() if name[:2] == "a."}
    assert_dtype(used, torch.float32, "in forward, the ignored parameters")
    assert_device(used, fsdp_world.device, "in forward, the ignored parameters")


@clause("summon.strategies", Level.OPTIONAL, needs=[Capability.SUMMON], since="0.2.1")
@cases(
    "options",
    grad_op={"strategy": Strategy.GRAD_OP},
    no_shard={"strategy": Strategy.NONE},
    no_shard_offload={"strategy": Strategy.NONE, "cpu_offload": True},
)
def test_summon_strategies(fsdp_world: World, options: Arguments) -> None:
    """Under the other strategies too, a summon must show the exact weights, and training must go
    on."""
    trial = nested(fsdp_world, 1, **options)

    with fsdp_world.summon(trial.sharded):
        summoned = copies(trial.probe.parameters())

    assert_same_tensors(summoned, weights(trial), "wrong parameters in the summon")
    trial.train(1)
