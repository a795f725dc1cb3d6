"""state: reading and loading the model's whole state."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Precision,
    Profile,
    Situation,
    StateKind,
    Strategy,
    Trial,
    World,
    adam,
    assert_same_tensors,
    clause,
    pairwise,
)
from fsdp_conformance.models.stateful import Counted, Frozen, Tied, Tiny
from fsdp_conformance.suites._cases import OFFLOADS, STRATEGIES, Arguments, cases
from fsdp_conformance.suites._checks import CPU, assert_device, copies
from fsdp_conformance.suites._saving import (
    PRECISIONS,
    UNITS,
    Factory,
    advance,
    assert_identical,
    reseeded,
    trained,
)

State = dict[str, Tensor]

each_setting = cases(
    "options",
    plain={},
    no_shard={"strategy": Strategy.NONE},
    fp16={"precision": PRECISIONS["fp16"]},
    offload={"cpu_offload": True},
)


def assert_loads(trial: Trial, state: State, load: Callable[[State], None]) -> None:
    """Collective: after `load` the model is exactly `state` and trains on from it, which leaves the
    caller's tensors alone."""
    __tracebackhide__ = True
    given = copies(state)
    load(given)
    trial.expect(state)
    with torch.no_grad():
        trial.set_mode(training=False)
        trial.forward()  # Before the state is read, which could refresh a stale copy.
        trial.set_mode(training=True)
    assert_identical(trial.sharded.full_state(), state, "wrong state after loading")
    trial.train(2)
    assert_identical(given, state, "the state that was handed in has changed")


@clause("state.full", Level.CORE, profile=Profile.TRAINING)
@cases("model", buffers=Counted, tied=Tied, frozen=Frozen, tiny=Tiny)
def test_full(fsdp_world: World, model: Factory) -> None:
    """The full state must have the plain model's names, shapes, dtypes and values, before and
    after training, and be the same on every rank. It has a tied weight under each of its names,
    frozen parameters and saved buffers, and no unsaved buffer."""
    world = fsdp_world
    trial = world.trial(world.recipe(model, UNITS))

    plain = world.seeded(model)().state_dict()
    assert_identical(trial.sharded.full_state(), plain, "wrong state before any step")
    advance(trial)
    state = trial.check_state()
    assert_identical(state, world.gather(state)[0], "the state differs from rank 0's")


@clause("state.into_plain_model", Level.CORE, profile=Profile.TRAINING)
@cases("model", buffers=Counted, tied=Tied)
def test_into_plain_model(fsdp_world: World, model: Factory) -> None:
    """A trained model's full state must load strictly into a differently seeded plain model,
    which then computes what the sharded model computes."""
    world = fsdp_world
    trial = trained(world, model, optimizer=adam)
    plain = reseeded(world, model)().to(world.device).eval()

    plain.load_state_dict(trial.sharded.full_state(), strict=True)

    trial.set_mode(training=False)
    with torch.no_grad():
        forward = trial.forward()
        output = plain(*forward.inputs[0][0])
    trial.check([output, *forward.outputs[1:]], "output of the plain model")


@clause("state.reading_changes_nothing", Level.CORE, profile=Profile.TRAINING)
@cases("units", single=(), nested=UNITS)
def test_reading_changes_nothing(fsdp_world: World, units: Sequence[str]) -> None:
    """Reading the full state before a forward, after a backward or after a step must change
    neither the state, nor the gradients, nor the training that follows."""
    trial = fsdp_world.trial(fsdp_world.recipe(Counted, units, optimizer=adam))

    for _ in range(3):
        first = trial.check_state()
        assert_identical(trial.sharded.full_state(), first, "a second reading differs")
        trial.backward(trial.forward())
        trial.check_state()
        trial.check_grads()
        trial.step()
        trial.check_state()
        trial.zero_grad()


@clause("state.reading_before_backward", Level.RECOMMENDED, profile=Profile.IRREGULAR)
@cases("strategy", full=Strategy.FULL, grad_op=Strategy.GRAD_OP)
def test_reading_before_backward(fsdp_world: World, strategy: Strategy) -> None:
    """The full state should be readable between a forward and its backward, and that backward
    should still give the right gradients."""
    trial = fsdp_world.trial(fsdp_world.recipe(Counted, UNITS, strategy=strategy))

    for _ in range(2):
        forward = trial.forward()
        trial.check_state()
        trial.backward(forward)
        trial.finish_step()
    trial.check_state()


@clause("state.state_dict", Level.OPTIONAL, needs=[Capability.STATE_DICT])
@pairwise(strategy=STRATEGIES, precision=PRECISIONS, offload=OFFLOADS)
def test_state_dict(
    fsdp_world: World, strategy: Strategy, precision: Precision | None, offload: bool
) -> None:
    """The library's full state dict must hold the master weights and the buffers as ordinary
    tensors, on every rank. It must survive `torch.save` and a load that allows only weights, and
    its parameters must outlast the next forward and backward."""
    trial = trained(fsdp_world, Tied, strategy=strategy, precision=precision, cpu_offload=offload)
    expected = trial.check_state()

    state = trial.sharded.state_dict()

    assert_identical(state, expected, "wrong state dict")
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    assert_identical(torch.load(file, CPU, weights_only=True), expected, "wrong saved state dict")
    trial.backward(trial.forward())
    kept, then = (
        {name: each[name] for name in trial.reference.masters} for each in (state, expected)
    )
    assert_same_tensors(kept, then, "the state dict has changed")
    trial.check_grads()


@clause("state.rank0_only", Level.OPTIONAL, needs=[Capability.RANK0_STATE_DICT])
@each_setting
def test_rank0_only(fsdp_world: World, options: Arguments) -> None:
    """A state dict for rank 0 alone must be complete there and on the CPU, and hold no parameter
    on any other rank. Training must go on as before.

    Other ranks may keep buffers in it, since they hold those whole in any case."""
    trial = trained(fsdp_world, Tied, rank0_state=True, **options)
    expected = trial.check_state()

    state = trial.sharded.rank0_state_dict()

    if fsdp_world.rank == 0:
        assert_identical(state, expected, "wrong state dict on rank 0")
        assert_device(state, CPU, "the state dict on rank 0")
    else:
        extra = [name for name in trial.reference.masters if name in state]
        assert not extra, f"only rank 0 may get parameters, but this rank got {extra}"
    trial.train(1)


@clause("state.load", Level.OPTIONAL, needs=[Capability.LOAD_STATE_DICT])
@pairwise(
    steps={"fresh": 0, "trained": 1}, strategy=STRATEGIES, precision=PRECISIONS, offload=OFFLOADS
)
def test_load(
    fsdp_world: World, steps: int, strategy: Strategy, precision: Precision | None, offload: bool
) -> None:
    """A plain model's state must load exactly into a differently seeded sharded model, whether
    that has run or not. The next forward uses it, training goes on from it, and the tensors that
    were handed in stay as they were."""
    world = fsdp_world
    options: Arguments = {"strategy": strategy, "precision": precision, "cpu_offload": offload}
    trial = world.trial(world.recipe(Tied, UNITS, **options))
    if steps:
        trial.train(steps)
    # Only its buffers are rounded, and only where a bundle of precisions will cast them.
    other = replace(world, rounds_weights=False).recipe(reseeded(world, Tied), **options).model()

    assert_loads(trial, other.state_dict(), trial.sharded.load_state_dict)


@clause("state.load_after_evaluation", Level.OPTIONAL, needs=[Capability.LOAD_STATE_DICT])
@cases("strategy", full=Strategy.FULL, grad_op=Strategy.GRAD_OP)
def test_load_after_evaluation(fsdp_world: World, strategy: Strategy) -> None:
    """A state that is loaded after a forward without a backward must replace whatever that
    forward left gathered."""
    world = fsdp_world
    trial = world.trial(world.recipe(Counted, UNITS, strategy=strategy))
    with torch.no_grad():
        trial.forward()

    assert_loads(trial, reseeded(world)().state_dict(), trial.sharded.load_state_dict)


@clause("state.load_from_rank0", Level.OPTIONAL, needs=[Capability.BROADCAST_LOAD])
@cases("options", plain={}, fp16={"precision": PRECISIONS["fp16"]}, offload={"cpu_offload": True})
def test_load_from_rank0(fsdp_world: World, options: Arguments) -> None:
    """A state that only rank 0 has must reach every rank exactly, buffers and tied weights
    included."""
    world = fsdp_world
    trial = world.trial(world.recipe(Tied, UNITS, **options))

    def load(state: State) -> None:
        trial.sharded.load_from_rank0({} if world.rank else state)

    assert_loads(trial, reseeded(world, Tied)().state_dict(), load)


@clause(
    "state.load_mismatch",
    Level.OPTIONAL,
    needs=[Capability.LOAD_STATE_DICT],
    effect=Effect.LOST_STATE,
)
@cases(
    "change",
    missing_parameter={"inner.core.bias": None},
    missing_buffer={"inner.core.gain": None},
    extra={"inner.core.stray": (5,)},
    transposed={"inner.core.weight": (6, 5)},
    longer={"inner.core.bias": (6,)},
    shorter={"inner.entry.bias": (5,)},
)
def test_load_mismatch(fsdp_world: World, change: dict[str, tuple[int, ...] | None]) -> None:
    """A state that lacks a tensor, has one too many, or has one of another shape must be refused
    on every rank, even where the number of elements or the size of a shard happens to fit."""
    world = fsdp_world
    sharded = world.shard(world.recipe(Counted, UNITS))
    state = {name: each for name, each in Counted().state_dict().items() if name not in change}
    state |= {name: torch.ones(shape) for name, shape in change.items() if shape}

    with world.refuses(Situation.STATE_MISMATCH):
        sharded.load_state_dict(state)


@clause(
    "state.wrong_config",
    Level.OPTIONAL,
    needs=[Capability.STATE_DICT_CONFIG, Capability.STATE_DICT],
)
@cases("kind", full="full", sharded="sharded")
def test_wrong_config(fsdp_world: World, kind: StateKind) -> None:
    """A kind of state dict must accept its own config and refuse that of another kind. A refused
    request must leave the earlier choice in force."""
    world = fsdp_world
    trial = trained(world)
    trial.sharded.configure_state_dict(kind, kind)
    trial.sharded.configure_state_dict("full", "full")

    with world.refuses(Situation.WRONG_STATE_CONFIG):
        trial.sharded.configure_state_dict(kind, "sharded" if kind == "full" else "full")

    trial.check_state(trial.sharded.state_dict())
