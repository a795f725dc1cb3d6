"""train: forwards and backwards that do not simply alternate, and graphs that are no chain."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness import (
    Capability,
    Level,
    OptimizerFactory,
    Pass,
    Precision,
    Profile,
    Strategy,
    Trial,
    World,
    clause,
    pairwise,
    precondition,
)
from fsdp_conformance.models import Dense, Nested
from fsdp_conformance.models.flows import Checkpointed, Modal, Routed
from fsdp_conformance.models.layouts import Chain
from fsdp_conformance.models.scales import PARTS, Keeps, Scales, Views
from fsdp_conformance.suites._cases import (
    OFFLOADS,
    STRATEGIES,
    Arguments,
    cases,
    each_optimizer,
    each_strategy,
    total,
)
from fsdp_conformance.suites._training import (
    evaluate,
    exact_steps,
    exact_trial,
    frozen,
    modules_of,
    train_with,
)

SPANS = {"inside": None, "around": 1, "around-two": 2}
"""Where `Checkpointed` has its checkpoints, relative to its units."""

each_division = cases("units", single=(), nested=Scales.UNITS)
each_setting = cases(
    "options",
    grad_op={"strategy": Strategy.GRAD_OP},
    no_shard={"strategy": Strategy.NONE},
    offload={"cpu_offload": True},
    bf16={"precision": Precision(param=torch.bfloat16)},
)


def evaluate_before_each_step(trial: Trial) -> None:
    __tracebackhide__ = True
    for _ in range(2):
        trial.backward(trial.forward(), loss=total)
        evaluate(trial)
        trial.finish_step()
    evaluate(trial)
    trial.check_state()


def abandon_a_forward_before_each_step(trial: Trial) -> None:
    __tracebackhide__ = True
    for _ in range(2):
        trial.forward()
        trial.backward(trial.forward(), loss=total)
        trial.finish_step()
    trial.check_state()


def train_checkpointed(world: World, reentrant: bool, span: int | None, **arguments: Any) -> None:
    __tracebackhide__ = True
    recipe = world.recipe(lambda: Checkpointed(reentrant, span), Checkpointed.UNITS, **arguments)
    trial = world.trial(recipe, watch=True)
    trial.train(3)
    precondition(trial.probe.forwards["blocks.0.0"].calls > 3, "backward recomputes a forward")


@clause("train.unit_called_twice", Level.CORE)
@each_optimizer
@cases("route", in_a_row=(0, 1, 1, 2), apart=(0, 1, 2, 0, 1, 0))
def test_unit_called_twice(
    fsdp_world: World, route: Sequence[int], optimizer: OptimizerFactory
) -> None:
    """A unit that one forward calls several times must get the sum of the gradients of all those
    calls."""
    trial = fsdp_world.trial(fsdp_world.recipe(Routed, Routed.UNITS, optimizer=optimizer))
    train_with(trial, "route", [route] * 3)


@clause("train.changing_order", Level.CORE)
def test_changing_order(fsdp_world: World) -> None:
    """Training must be correct when units run in another order than they were registered in, and
    in another one in each step, as long as all ranks agree."""
    trial = fsdp_world.trial(fsdp_world.recipe(Routed, Routed.UNITS))
    train_with(trial, "route", [(2, 0, 1), (2, 0, 1), (0, 1, 2), (1, 2, 0)])


@clause("train.joint_backward", Level.CORE)
@each_optimizer
@cases("units", single=(), nested=Nested.UNITS)
def test_joint_backward(
    fsdp_world: World, units: Sequence[str], optimizer: OptimizerFactory
) -> None:
    """One backward over the losses of several forwards must give the sum of their gradients."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, units, optimizer=optimizer))

    for count in (2, 3, 1):
        trial.backward(*[trial.forward() for _ in range(count)])
        trial.finish_step()
    trial.check_state()


@clause("train.reuse_options", Level.OPTIONAL)
@pairwise(strategy=STRATEGIES, offload=OFFLOADS)
def test_reuse_options(fsdp_world: World, strategy: Strategy, offload: bool) -> None:
    """Under every strategy and under CPU offload, one backward must sum the gradients of all calls
    of a unit, within one forward and across several."""
    recipe = fsdp_world.recipe(Routed, Routed.UNITS, strategy=strategy, cpu_offload=offload)
    trial = fsdp_world.trial(recipe)

    for _ in range(2):
        routes = [(0, 1, 1, 2, 0), (2, 1, 0)]
        trial.backward(*[trial.forward(*trial.batch(), route=route) for route in routes])
        trial.finish_step()
    trial.check_state()


@clause("train.separate_backwards", Level.RECOMMENDED, profile=Profile.IRREGULAR)
@pairwise(
    strategy=STRATEGIES,
    units={"nested": Scales.UNITS, "single": ()},
    order={"in-order": (0, 1), "reversed": (1, 0)},
)
def test_separate_backwards(
    fsdp_world: World, strategy: Strategy, units: Sequence[str], order: Sequence[int]
) -> None:
    """Two forwards followed by a backward for each, in either order, should give the sum of their
    gradients."""
    trial = exact_trial(fsdp_world, units=units, strategy=strategy)

    for _ in range(2):
        passes = [trial.forward(), trial.forward()]
        for index in order:
            trial.backward(passes[index], loss=total)
        trial.finish_step()
    trial.check_state()


@clause("train.evaluation", Level.CORE)
@each_optimizer
@cases("units", single=(), nested=Modal.UNITS)
def test_evaluation(fsdp_world: World, units: Sequence[str], optimizer: OptimizerFactory) -> None:
    """Evaluation before and between steps must reach every module, use the current weights and
    this rank's own buffers, and leave later training as it would have been."""
    trial = fsdp_world.trial(fsdp_world.recipe(Modal, units, optimizer=optimizer))

    for evaluations in (1, 2, 1):
        for _ in range(evaluations):
            evaluate(trial)
        trial.backward(trial.forward())
        trial.finish_step()
    evaluate(trial)
    trial.check_state()


@clause("train.evaluation_options", Level.OPTIONAL)
@each_setting
def test_evaluation_options(fsdp_world: World, options: Arguments) -> None:
    """Under every strategy, CPU offload and mixed precision, a forward without gradients between
    steps must use the current weights, and leave later training as it would have been."""
    trial = exact_trial(fsdp_world, **options)

    for _ in range(2):
        evaluate(trial)
        trial.backward(trial.forward(), loss=total)
        trial.finish_step()
    evaluate(trial)
    trial.check_state()


@clause("train.forward_before_step", Level.CORE, profile=Profile.IRREGULAR)
@each_division
def test_forward_before_step(fsdp_world: World, units: Sequence[str]) -> None:
    """A forward without gradients between a backward and its step must leave the gradients as
    they are, and the forward after the step must use the new weights."""
    evaluate_before_each_step(exact_trial(fsdp_world, units=units))


@clause("train.forward_before_step_options", Level.OPTIONAL, profile=Profile.IRREGULAR)
@each_setting
def test_forward_before_step_options(fsdp_world: World, options: Arguments) -> None:
    """Under every strategy, CPU offload and mixed precision, a forward without gradients between
    a backward and its step must change neither that step nor the forward after it."""
    evaluate_before_each_step(exact_trial(fsdp_world, **options))


@clause("train.abandoned_forward", Level.CORE, profile=Profile.IRREGULAR)
@each_division
def test_abandoned_forward(fsdp_world: World, units: Sequence[str]) -> None:
    """A forward that records a graph, but whose output is dropped without a backward, must have no
    effect on the next forward and backward."""
    abandon_a_forward_before_each_step(exact_trial(fsdp_world, units=units))


@clause("train.abandoned_forward_options", Level.OPTIONAL, profile=Profile.IRREGULAR)
@each_setting
@each_division
def test_abandoned_forward_options(
    fsdp_world: World, units: Sequence[str], options: Arguments
) -> None:
    """Under every strategy, CPU offload and mixed precision, the backward that follows an
    abandoned forward must still reduce every gradient."""
    abandon_a_forward_before_each_step(exact_trial(fsdp_world, units=units, **options))


@clause(
    "train.late_optimizer",
    Level.OPTIONAL,
    needs=[Capability.LATE_OPTIMIZER],
    profile=Profile.IRREGULAR,
)
@each_strategy
@cases("evaluated", after_evaluation=True, after_training=False)
def test_late_optimizer(fsdp_world: World, evaluated: bool, strategy: Strategy) -> None:
    """An optimizer that is built from the model's parameters after whole steps, or after a forward
    without gradients, must train every parameter."""
    trial = exact_trial(fsdp_world, strategy=strategy)
    if evaluated:
        evaluate(trial)
    else:
        exact_steps(trial, 1)

    trial.rebuild_optimizer()

    for _ in range(2):
        trial.backward(trial.forward(), loss=total)
        trial.step()
        trial.zero_grad()
    trial.check_state()


@clause("train.checkpointing", Level.CORE)
@each_optimizer
@cases("span", **SPANS)
def test_checkpointing(fsdp_world: World, span: int | None, optimizer: OptimizerFactory) -> None:
    """Non-reentrant activation checkpointing, inside a unit or around one or several, must
    recompute with whole parameters, and must not change outputs, gradients or weights."""
    train_checkpointed(fsdp_world, False, span, optimizer=optimizer)


@clause("train.checkpointing_options", Level.OPTIONAL)
@pairwise(strategy=STRATEGIES, offload=OFFLOADS, span=SPANS)
def test_checkpointing_options(
    fsdp_world: World, strategy: Strategy, offload: bool, span: int | None
) -> None:
    """Under every strategy and under CPU offload, non-reentrant activation checkpointing must not
    change outputs, gradients or weights."""
    train_checkpointed(fsdp_world, False, span, strategy=strategy, cpu_offload=offload)


@clause("train.reentrant_checkpointing", Level.OPTIONAL, needs=[Capability.REENTRANT_CHECKPOINT])
@pairwise(strategy=STRATEGIES, offload=OFFLOADS, span=SPANS)
def test_reentrant_checkpointing(
    fsdp_world: World, strategy: Strategy, offload: bool, span: int | None
) -> None:
    """Reentrant activation checkpointing, inside a unit or around one or several, must not change
    outputs, gradients or weights, although it runs a backward within the backward."""
    train_checkpointed(fsdp_world, True, span, strategy=strategy, cpu_offload=offload)


@clause("train.view_changed_in_place", Level.RECOMMENDED, profile=Profile.IRREGULAR)
@each_strategy
@cases("changed", root="", inner="inner")
def test_view_changed_in_place(fsdp_world: World, changed: str, strategy: Strategy) -> None:
    """When a unit returns a view and its caller changes that view in place, gradients should still
    match the reference."""
    trial = exact_trial(fsdp_world, lambda ranks: Views(ranks, changed), strategy=strategy)

    def loss(output: Tensor) -> Tensor:
        return total(output if changed else output.add_(1))

    for _ in range(2):
        trial.backward(trial.forward(), loss=loss)
        trial.finish_step()
    trial.check_state()


@clause("train.input_changed_in_place", Level.RECOMMENDED, profile=Profile.IRREGULAR)
@cases("freeze", trainable=(), frozen=["1"])
def test_input_changed_in_place(fsdp_world: World, freeze: Sequence[str]) -> None:
    """A unit that changes its input in place, as one does that starts with an in-place activation,
    should train correctly."""

    def build() -> nn.Module:
        return Chain(7, Dense(7, 5), nn.Sequential(nn.SiLU(inplace=True), Dense(5, 3)))

    fsdp_world.trial(fsdp_world.recipe(frozen(build, freeze), ["1"])).train(2)


@clause("train.hidden_value", Level.RECOMMENDED, profile=Profile.IRREGULAR)
@each_strategy
@cases("parts", root=["stem"], inner=["inner"], without_output=PARTS)
def test_hidden_value(fsdp_world: World, parts: Sequence[str], strategy: Strategy) -> None:
    """When the loss uses a value that a module kept from its forward instead of returning it,
    beside the output or in its place, gradients should still match the reference."""
    trial = exact_trial(fsdp_world, Keeps, strategy=strategy)
    sides = modules_of(trial)

    for _ in range(2):
        done = trial.forward()
        values = [[modules[part].hidden for part in parts] for modules in sides]
        if parts != PARTS:
            values = [[*kept, output] for kept, output in zip(values, done.outputs, strict=True)]
        trial.backward(Pass(done.inputs, [torch.cat(each) for each in values]), loss=total)
        trial.finish_step()
    trial.check_state()
