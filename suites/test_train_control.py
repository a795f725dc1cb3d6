"""Calls and options by which a user takes part of the library's work in hand."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Options,
    Precision,
    Strategy,
    World,
    assert_same_tensors,
    clause,
    min_world_size,
    world_size,
)
from fsdp_conformance.models import Nested
from fsdp_conformance.models.decoder import Decoder, decode
from fsdp_conformance.models.gains import TwoGains
from fsdp_conformance.models.scales import Scales
from fsdp_conformance.models.scripted import Caller
from fsdp_conformance.suites._cases import (
    Arguments,
    cases,
    each_casting,
    each_storage,
    when,
)
from fsdp_conformance.suites._checks import assert_dtype, copies
from fsdp_conformance.suites._training import end_step, exact_steps, exact_trial, step_by, train_by

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@clause("train.unshard", Level.OPTIONAL, needs=[Capability.UNSHARD], since="0.2.1")
@min_world_size(2)
@each_storage
@cases("wait", at_once=True, later=False)
def test_unshard(fsdp_world: World, wait: bool, options: Arguments) -> None:
    """A unit that is gathered by hand must show its current weights, and must serve the next
    forward. One that is freed by hand must be gathered anew, for a backward or after a step."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, **options), watch=True)
    sharded, dtype = trial.sharded, BF16 if "precision" in options else FP32

    for _ in range(2):
        expected = {"weight": trial.check_state()["head.weight"].to(dtype)}
        finish = sharded.unshard("head", wait)
        sharded.unshard("", wait)  # Its forward waits for it.
        finish()
        found = {"weight": trial.probe.parameters()["head.weight"]}
        assert_same_tensors(found, expected, "wrong weights in a unit that was gathered by hand")
        done = trial.forward()
        sharded.reshard("")
        assert not trial.probe.gathered(), "a unit that was freed by hand is still gathered"
        trial.backward(done)
        end_step(trial)
    trial.check_state()


@clause("call.generation_gathered", Level.OPTIONAL, needs=[Capability.UNSHARD], since="0.2.1")
@each_casting
def test_generation_gathered(fsdp_world: World, options: Arguments) -> None:
    """A model whose units are all gathered by hand must be able to generate between steps, and must
    train on once they are freed."""
    trial = fsdp_world.trial(fsdp_world.recipe(Decoder, Decoder.UNITS, **options))
    units = ("", *Decoder.UNITS)

    for _ in range(2):
        step_by(trial, trial.forward)
        for unit in units:
            trial.sharded.unshard(unit, wait=True)
        trial.call(decode)
        for unit in units:
            trial.sharded.reshard(unit)
    train_by(trial, trial.forward, 1)


@clause(
    "accumulate.keep_gathered",
    Level.OPTIONAL,
    needs=[Capability.KEEP_GATHERED],
    uses=when(Capability.NO_SYNC, sync=False),
    since="0.2.1",
)
@min_world_size(2)
@each_storage
@cases("sync", sync=True, no_sync=False)
def test_keep_gathered(fsdp_world: World, sync: bool, options: Arguments) -> None:
    """Where units are kept gathered between the passes of a step, none may be freed before the
    last, gradients must add up, and the next step must use the new weights."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, **options), watch=True)

    def assert_kept() -> None:
        owners = {path for path, each in trial.probe.forwards.items() if each.parameters}
        assert trial.probe.gathered() == owners, "a unit that should be kept has been freed"

    for _ in range(2):
        with trial.sharded.keep_gathered(), nullcontext() if sync else trial.no_sync():
            for _ in range(2):
                done = trial.forward()
                assert_kept()
                trial.backward(done)
                assert_kept()
        trial.backward(trial.forward())
        assert not trial.probe.gathered(), "a unit is still gathered after the last backward"
        end_step(trial)
    trial.check_state()


@clause(
    "precision.by_unit",
    Level.OPTIONAL,
    needs=[Capability.UNIT_OPTIONS, Capability.MIXED_PRECISION],
    uses=[Capability.SHARD_GRAD_OP],
    since="0.2.1",
)
@world_size(2)
@cases("dtypes", wider=(BF16, FP32), narrower=(FP32, BF16), other=(BF16, FP16))
def test_by_unit(fsdp_world: World, dtypes: tuple[torch.dtype, torch.dtype]) -> None:
    """A unit with a precision and a strategy of its own, such as a router that is kept in fp32,
    must compute in that precision, the others in theirs, and all must train exactly."""
    usual, own = (Precision(each) for each in dtypes)
    apart = {"inner": Options(precision=own, strategy=Strategy.GRAD_OP)}
    trial = exact_trial(fsdp_world, precision=usual, unit_options=apart, watch=True)

    exact_steps(trial)

    for name, seen in trial.probe.used_parameters().items():
        assert_dtype({name: seen}, dtypes[name.startswith("inner.")], "in forward, the parameter")
    trial.forward()
    kept = trial.probe.gathered() & set(Scales.UNITS)
    assert kept == {"inner"}, f"only that unit must stay gathered after forward, but {kept} do"


@clause(
    "precision.output_dtype",
    Level.OPTIONAL,
    needs=[Capability.MIXED_PRECISION, Capability.OUTPUT_DTYPE],
    since="0.2.1",
)
@cases("recomputed", stored=False, recomputed=True)
def test_output_dtype(fsdp_world: World, recomputed: bool) -> None:
    """Each unit must return its floating-point results in the output dtype and its integers as they
    are, also when a checkpoint around it runs it again."""
    results: list[tuple[torch.dtype, torch.dtype]] = []

    def unit(module: Any, x: Tensor) -> Any:
        return module.layer(x.to(module.weight.dtype)), module.serial

    def inner(module: Any, x: Tensor) -> Tensor:
        for each in (module.a, module.b):
            x, serial = each(x)
            results.extend([(x.dtype, serial.dtype)] * (module is trial.model))
            x = x.sin()
        return x

    def root(module: Any, x: Tensor) -> Any:
        y = checkpoint(inner, module, x, use_reentrant=False) if recomputed else inner(module, x)
        return unit(module, y)

    precision = Precision(BF16, output=FP32)
    world = fsdp_world
    trial = world.trial(world.recipe(lambda: Caller(root, unit), Caller.UNITS, precision=precision))

    train_by(trial, trial.forward)
    with torch.no_grad():
        output, serial = trial.forward().outputs[0]

    found = {*results, (output.dtype, serial.dtype)}
    assert found == {(FP32, torch.int64)}, f"units must return fp32 and int64, but return {found}"


@clause(
    "precision.uncast_inputs",
    Level.OPTIONAL,
    needs=[Capability.MIXED_PRECISION, Capability.UNCAST_INPUTS],
    since="0.2.1",
)
def test_uncast_inputs(fsdp_world: World) -> None:
    """Where inputs are not to be cast, fp32 values such as positions must reach every unit
    whole."""
    world = fsdp_world
    recipe = world.recipe(TwoGains, ["b"], precision=Precision(BF16, uncast_inputs=True))
    x = torch.full((5,), 1 + 2**-12, device=world.device)

    output = world.shard(recipe).forward(x)

    assert_same_tensors({"output": output}, {"output": 2 * x}, "an input has been rounded")


@clause(
    "summon.grads",
    Level.OPTIONAL,
    needs=[Capability.SUMMON, Capability.SUMMON_GRADS],
    effect=Effect.WRONG_RESULT,
    uses=when(Capability.SUMMON_WRITEBACK, writeback=True),
    since="0.2.1",
)
@each_casting
@cases("writeback", read=False, edit=True)
def test_summon_grads(fsdp_world: World, writeback: bool, options: Arguments) -> None:
    """A summon with gradients must show each parameter's whole gradient. The step must use them as
    they were, or as they were edited with `writeback`."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, **options))
    plain = [side.grads for side in (trial.reference, trial.baseline)]

    for _ in range(2):
        trial.backward(trial.forward())
        with fsdp_world.summon(trial.sharded, with_grads=True, writeback=writeback):
            grads: Any = {name: each.grad for name, each in trial.probe.parameters().items()}
            sides = [grads, *(each() for each in plain)]
            trial.check_grads(copies(grads))
            for grad in (each for side in sides for each in side.values() if writeback):
                grad.mul_(-0.5)
        end_step(trial)
    trial.check_state()
