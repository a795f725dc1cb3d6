"""precision: whole steps in low precision, under autocast, and with a scaled loss."""

from __future__ import annotations

import math

import torch

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    OptimizerFactory,
    Precision,
    Profile,
    Situation,
    Strategy,
    World,
    adam,
    assert_same_tensors,
    clause,
    min_world_size,
    pairwise,
    sgd,
    world_size,
)
from fsdp_conformance.models import Nested
from fsdp_conformance.models.gains import Keyed, Tally, TwoGains
from fsdp_conformance.suites._cases import (
    OFFLOADS,
    STRATEGIES,
    Arguments,
    cases,
    dtypes,
    each_strategy,
    total,
)
from fsdp_conformance.suites._checks import assert_dtype, assert_used, weights
from fsdp_conformance.suites._gradients import PRECISIONS, assert_gains, lopsided

MIXED = Capability.MIXED_PRECISION
SCALING = Capability.LOSS_SCALING
LOW = {"bf16": torch.bfloat16, "fp16": torch.float16}
SCALED = {"fp32": None, "fp16": Precision(torch.float16)}
SCALE = 1024.0


@clause("precision.training", Level.OPTIONAL, needs=[MIXED], uses=dtypes)
@pairwise(
    dtype=LOW,
    reduce={"same": None, "fp32": torch.float32},
    strategy=STRATEGIES,
    offload=OFFLOADS,
    optimizer={"sgd": sgd, "adam": adam},
)
def test_training(
    fsdp_world: World,
    dtype: torch.dtype,
    reduce: torch.dtype | None,
    strategy: Strategy,
    offload: bool,
    optimizer: OptimizerFactory,
) -> None:
    """Under mixed precision the model must train correctly with every strategy, and each forward
    must compute with exactly the current master weights, rounded."""
    options: Arguments = {
        "precision": Precision(dtype, reduce),
        "strategy": strategy,
        "cpu_offload": offload,
    }
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, optimizer=optimizer, **options)
    trial = fsdp_world.trial(recipe, watch=True)

    trial.train(2)

    masters = weights(trial)
    trial.forward()
    assert_used(trial, masters, "the forward after two steps")


@clause(
    "precision.buffer_updates", Level.OPTIONAL, needs=[MIXED], effect=Effect.INTERFACE, uses=dtypes
)
@cases("buffer", buffer_none=None, buffer_bf16=torch.bfloat16)
def test_buffer_updates(fsdp_world: World, buffer: torch.dtype | None) -> None:
    """What forward writes to a buffer must last and stay per rank, also across a reading of the
    state. The state must have buffers in their original dtype, and integer ones exactly."""
    precision = Precision(torch.bfloat16, buffer=buffer)
    trial = fsdp_world.trial(fsdp_world.recipe(Tally, Tally.UNITS, precision=precision))

    for _ in range(2):
        trial.train(2)

        state, expected = trial.sharded.full_state(), dict(trial.reference.model.named_buffers())
        assert_same_tensors({name: state[name] for name in expected}, expected, "wrong buffers")
        totals = {name: value for name, value in state.items() if name.endswith("total")}
        assert_dtype(totals, torch.float32, "buffers in the state")


@clause("precision.integer_inputs", Level.OPTIONAL, needs=[MIXED])
def test_integer_inputs(fsdp_world: World) -> None:
    """Under mixed precision, integer inputs must keep their exact values, however large."""
    recipe = fsdp_world.recipe(Keyed, ["gain"], precision=Precision(torch.bfloat16))

    fsdp_world.trial(recipe).forward()


@clause(
    "precision.reduction_after_thaw",
    Level.OPTIONAL,
    needs=[MIXED, Capability.REDUCE_DTYPE, Capability.FREEZE_LATER],
    profile=Profile.FINE_TUNING,
)
@world_size(2)
def test_reduction_after_thaw(fsdp_world: World) -> None:
    """A unit that was frozen in the first step must, once thawed, be reduced in the reduction's
    dtype like any other."""
    trial = fsdp_world.trial(fsdp_world.recipe(TwoGains, ["a"], precision=PRECISIONS["bf16+fp32"]))
    trial.set_trainable("a", False)
    trial.backward(trial.forward(), loss=total)
    trial.finish_step()

    trial.set_trainable("a", True)
    trial.backward(trial.forward(lopsided(fsdp_world)), loss=total)

    assert_gains(trial, (2048 + 2) / 2, "the mean is not that of fp32")


@clause("precision.large_mean", Level.RECOMMENDED, needs=[MIXED])
@min_world_size(2)
@each_strategy
def test_large_mean(fsdp_world: World, strategy: Strategy) -> None:
    """Gradients that are reduced in fp16 should not overflow merely because their sum over the
    ranks would.

    The sum is less than twice too large, so a library that divides in part before the reduction
    and in part after it passes."""
    world, half = fsdp_world, torch.float16
    recipe = world.recipe(TwoGains, ["a"], strategy=strategy, precision=Precision(half))
    trial, sums = world.trial(recipe), world.adapter.gradient_reduction == "sum"
    part = trial.loss_factor  # A sum that is meant has to fit.
    x = torch.full((5,), 2.0 ** math.ceil(16 - math.log2(world.size)))

    trial.sharded.backward(total(trial.sharded.forward(x.to(world.device, half))) * part)

    expected = dict.fromkeys(["a.w", "b.w"], x * part * (world.size if sums else 1))
    rounding = dict.fromkeys(expected, world.size * torch.finfo(half).eps)
    assert_same_tensors(
        trial.sharded.full_grads(), expected, "wrong mean of large gradients", rounding
    )


@clause("precision.autocast", Level.OPTIONAL, needs=[Capability.AUTOCAST])
@pairwise(dtype=LOW, strategy=STRATEGIES)
def test_autocast(fsdp_world: World, dtype: torch.dtype, strategy: Strategy) -> None:
    """Under `torch.autocast`, forward must get fp32 parameters, compute in the low precision where
    the plain model does, and train correctly."""
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, strategy=strategy)
    trial = fsdp_world.trial(recipe, watch=True)

    for _ in range(3):
        with trial.autocast(dtype):
            forward = trial.forward()
        assert_dtype({"output": forward.outputs[0]}, dtype, "under autocast, the output")
        assert_dtype(trial.probe.used_parameters(), torch.float32, "under autocast, parameters")
        trial.backward(forward)
        trial.finish_step()
    trial.check_state()


@clause("precision.loss_scaling", Level.OPTIONAL, needs=[SCALING])
@pairwise(precision=SCALED, strategy=STRATEGIES, offload=OFFLOADS)
def test_loss_scaling(
    fsdp_world: World, precision: Precision | None, strategy: Strategy, offload: bool
) -> None:
    """With a scaled loss, backward must give gradients that are larger by the scale, and the step
    must be that of the unscaled ones."""
    options: Arguments = {"precision": precision, "strategy": strategy, "cpu_offload": offload}
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, loss_scale=SCALE, **options))

    trial.train(2)

    assert trial.sharded.loss_scale() == SCALE, "the scale changed without an overflow"


@clause("precision.overflow_on_one_rank", Level.OPTIONAL, needs=[SCALING])
@min_world_size(2)
@pairwise(element={"first": 0, "last": -1}, precision=SCALED, strategy=STRATEGIES, offload=OFFLOADS)
def test_overflow_on_one_rank(
    fsdp_world: World, element: int, precision: Precision | None, strategy: Strategy, offload: bool
) -> None:
    """If one element of one rank's gradient overflows, all ranks must skip the step for all
    parameters, lower the scale alike, and then train on correctly."""
    world = fsdp_world
    options: Arguments = {"precision": precision, "strategy": strategy, "cpu_offload": offload}
    trial = world.trial(world.recipe(TwoGains, ["a"], optimizer=adam, loss_scale=8.0, **options))
    x = torch.ones(5, dtype=precision.param if precision else None)
    x[element] = math.inf if world.rank == world.size - 1 else 1

    trial.sharded.backward(total(trial.sharded.forward(x.to(world.device))))
    trial.sharded.step()
    trial.zero_grad()

    trial.check_state()
    scales = world.gather(trial.sharded.loss_scale())
    assert scales == [scales[0]] * world.size, f"the ranks' scales differ: {scales}"
    assert 0 < scales[0] < 8, f"the scale must fall from 8 after an overflow, but is {scales[0]}"
    trial.train(2)


@clause(
    "precision.mixed_dtypes",
    Level.OPTIONAL,
    needs=[Capability.LOW_PRECISION_MASTERS],
    profile=Profile.IRREGULAR,
    effect=Effect.INTERFACE,
    earlier_levels={"0.1": Level.RECOMMENDED},
)
@cases("low", first="a", last="b")
def test_mixed_dtypes(fsdp_world: World, low: str) -> None:
    """A unit whose parameters differ in dtype must be refused, or each must be trained in its
    own dtype."""
    world = fsdp_world

    def build() -> TwoGains:
        model = TwoGains()
        for weight in model.parameters():
            weight.detach().add_(2**-12)  # bf16 drops this.
        model.get_submodule(low).bfloat16()
        return model

    with world.may_refuse(Situation.MIXED_DTYPES):
        trial = world.trial(world.recipe(build), exact=True)
        trial.backward(trial.forward(torch.full((5,), world.size * (world.rank + 1.0))), loss=total)
        trial.finish_step()
        trial.check_state()
