"""train: the plain loop, under each option, optimizer and kind of input."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdp_conformance.harness import (
    Capability,
    Level,
    OptimizerFactory,
    ParameterGroup,
    Pass,
    Prefetch,
    Profile,
    Strategy,
    World,
    adamw,
    assert_same_tensors,
    clause,
    min_world_size,
    momentum,
    pairwise,
    sgd,
)
from fsdp_conformance.models import Dense, Nested
from fsdp_conformance.models.flows import Packed, Packing, Record
from fsdp_conformance.models.scales import Scales
from fsdp_conformance.suites._cases import (
    OFFLOADS,
    STRATEGIES,
    cases,
    each_optimizer,
    each_strategy,
    total,
)
from fsdp_conformance.suites._checks import require_ranks_differ
from fsdp_conformance.suites._training import (
    OPTIMIZERS,
    exact_steps,
    exact_trial,
    frozen,
    train_with,
)

each_stateful = cases("optimizer", momentum=momentum, adamw=adamw)


@clause("train.steps", Level.CORE)
@cases("optimizer", **OPTIMIZERS)
@cases("units", single=(), nested=Nested.UNITS)
def test_steps(fsdp_world: World, units: Sequence[str], optimizer: OptimizerFactory) -> None:
    """In each of several steps, every rank's outputs, input gradients and parameter gradients must
    match the reference, and so must the weights at the end, under SGD, SGD with momentum, Adam
    and AdamW."""
    fsdp_world.trial(fsdp_world.recipe(Nested, units, optimizer=optimizer)).train(5)


@clause("train.gradient_mean", Level.CORE)
@cases("units", single=(), nested=Scales.UNITS)
def test_gradient_mean(fsdp_world: World, units: Sequence[str]) -> None:
    """A parameter's gradient must be the mean of the ranks' gradients. Where no operation needs
    rounding, outputs, gradients and weights must be exact."""
    trial = exact_trial(fsdp_world, units=units)

    for _ in range(3):
        (x,) = trial.batch()
        require_ranks_differ(fsdp_world, {"input": x}, "the batches")
        trial.backward(trial.forward(x), loss=total)
        trial.finish_step()
    trial.check_state()


@clause("train.options", Level.OPTIONAL)
@pairwise(
    strategy=STRATEGIES,
    offload=OFFLOADS,
    prefetch={f"prefetch-{each}": each for each in Prefetch},
    optimizer=OPTIMIZERS,
    units={"nested": Nested.UNITS, "single": ()},
)
def test_options(
    fsdp_world: World,
    strategy: Strategy,
    offload: bool,
    prefetch: Prefetch,
    optimizer: OptimizerFactory,
    units: Sequence[str],
) -> None:
    """Every sharding strategy, CPU offload and prefetching that a library offers must leave the
    outputs, gradients and weights of training as they are, alone and combined."""
    recipe = fsdp_world.recipe(
        Nested,
        units,
        optimizer=optimizer,
        strategy=strategy,
        cpu_offload=offload,
        prefetch=prefetch,
    )
    fsdp_world.trial(recipe).train(3)


@clause("train.uneven_batches", Level.CORE)
@cases("input_grad", input_grad=True, no_input_grad=False)
def test_uneven_batches(fsdp_world: World, input_grad: bool) -> None:
    """Batches may differ in size between ranks and between steps, and need not require a gradient.
    Each rank's gradient must still count equally in the mean."""
    world = fsdp_world
    trial = world.trial(world.recipe(Nested, ["stem", *Nested.UNITS]))

    for step in range(3):
        rows = 1 + 2 * ((world.rank + step) % 3)
        x = torch.randn(rows, 5, generator=world.generator(step))
        trial.backward(trial.forward(x.requires_grad_(input_grad)))
        trial.finish_step()
    trial.check_state()


@clause("train.zero_grad", Level.CORE)
@each_optimizer
@cases("kinds", to_none=[True] * 3, in_place=[False] * 3, mixed=[False, True, False])
def test_zero_grad(fsdp_world: World, kinds: Sequence[bool], optimizer: OptimizerFactory) -> None:
    """Whether gradients are dropped or filled with zeros, and whether or not a step has used
    them, the next backward must start from nothing."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, optimizer=optimizer))

    for set_to_none, step in zip(kinds, [True, False, True], strict=True):
        trial.backward(trial.forward())
        if step:
            trial.check_grads()
            trial.step()
        trial.zero_grad(set_to_none)
    trial.train(1)


@clause("train.zero_grad_options", Level.OPTIONAL)
@pairwise(strategy=STRATEGIES, offload=OFFLOADS)
def test_zero_grad_options(fsdp_world: World, strategy: Strategy, offload: bool) -> None:
    """Under every strategy and under CPU offload, gradients that were filled with zeros, even
    between a forward and its backward, must leave nothing behind."""
    trial = exact_trial(fsdp_world, strategy=strategy, cpu_offload=offload)

    for _ in range(3):
        done = trial.forward()
        trial.zero_grad(set_to_none=False)
        trial.backward(done, loss=total)
        trial.check_grads()
        trial.step()
        trial.zero_grad(set_to_none=False)
    trial.check_state()


@clause("train.unit_parameter_groups", Level.OPTIONAL, needs=[Capability.UNIT_PARAMETER_GROUPS])
@each_stateful
def test_unit_parameter_groups(fsdp_world: World, optimizer: OptimizerFactory) -> None:
    """Optimizer settings that are given for whole units must apply to their parameters, and to no
    others."""
    groups = (
        ParameterGroup(("inner.core",), {"lr": 0.0}),
        ParameterGroup(("head",), {"lr": 0.05, "weight_decay": 0.5}),
    )
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, optimizer=optimizer, parameter_groups=groups)
    fsdp_world.trial(recipe).train(3)


@clause("train.parameter_groups", Level.OPTIONAL, needs=[Capability.PARAMETER_GROUPS])
@each_stateful
@each_strategy
def test_parameter_groups(
    fsdp_world: World, strategy: Strategy, optimizer: OptimizerFactory
) -> None:
    """Optimizer settings that are given for single parameters must apply to every element of
    those, and to no neighbour in the same unit."""
    groups = (
        ParameterGroup(("gate", "inner.core.bias"), {"lr": 0.0}),
        ParameterGroup(("inner.entry.weight", "head.weight"), {"lr": 0.05, "weight_decay": 0.5}),
    )
    recipe = fsdp_world.recipe(
        Nested, Nested.UNITS, optimizer=optimizer, parameter_groups=groups, strategy=strategy
    )
    fsdp_world.trial(recipe).train(3)


@clause(
    "train.group_key_order",
    Level.RECOMMENDED,
    needs=[Capability.UNIT_PARAMETER_GROUPS],
    profile=Profile.IRREGULAR,
    since="0.2",
)
def test_group_key_order(fsdp_world: World) -> None:
    """An optimizer's group should be accepted with its settings before `params`, as torch's own
    optimizers accept it."""

    def settings_first(groups: Iterable[Any]) -> torch.optim.Optimizer:
        return sgd([{"lr": 0.25, **each} if isinstance(each, dict) else each for each in groups])

    groups = (ParameterGroup(("head",), {"lr": 0.05}),)
    recipe = fsdp_world.recipe(
        Nested, Nested.UNITS, optimizer=settings_first, parameter_groups=groups
    )
    fsdp_world.trial(recipe).train(1)


@clause("train.structures", Level.CORE)
@cases(
    "packing",
    tuple=Packing(lambda a, b: (a, b), lambda pair: pair),
    dict=Packing(lambda a, b: {"a": a, "b": b}, lambda pair: (pair["a"], pair["b"])),
    nested=Packing(
        lambda a, b: [None, {"deep": (a, "label", a.new_ones(2, dtype=torch.int64))}, [b]],
        lambda pair: (pair[1]["deep"][0], pair[2][0]),
    ),
)
def test_structures(fsdp_world: World, packing: Packing) -> None:
    """The root and inner units must take and return tuples, lists and dicts, nested and mixed with
    other values, by position or by keyword. Gradients must flow through every tensor in them."""
    trial = fsdp_world.trial(fsdp_world.recipe(lambda: Packed(packing), Packed.UNITS))
    train_with(trial, "factor", [0.5, 1.5, 1.0])


@clause("train.dataclasses", Level.RECOMMENDED)
def test_dataclasses(fsdp_world: World) -> None:
    """Gradients should flow through tensors that units take and return in a dataclass."""
    packing = Packing(Record, lambda pair: (pair.first, pair.second))
    fsdp_world.trial(fsdp_world.recipe(lambda: Packed(packing), Packed.UNITS)).train(3)


@clause("train.outside_modules", Level.CORE)
@cases("paths", trainable=(), frozen_entry=("gate", "stem"))
def test_outside_modules(fsdp_world: World, paths: Sequence[str]) -> None:
    """Plain modules before and after the sharded model must get the gradients of this rank's
    batch alone, also where the sharded model's first layers are frozen."""
    world = fsdp_world
    trial = world.trial(world.recipe(frozen(Nested, paths), Nested.UNITS))
    models: list[Any] = [trial.sharded.forward, trial.reference.model, trial.baseline.model]
    build = world.seeded(lambda: nn.ModuleList([Dense(5, 5), Dense(3, 2)]), offset=1)
    outside = [build().to(world.device), build().double(), build().to(world.device)]

    for _ in range(2):
        batch = trial.batch()
        inputs = [side.place(batch) for side in (trial.baseline, trial.reference, trial.baseline)]
        sides = zip(outside, models, inputs, strict=True)
        trial.backward(Pass(inputs, [last(model(first(*x))) for (first, last), model, x in sides]))

        grads = [{name: p.grad for name, p in each.named_parameters()} for each in outside]
        trial.check(grads, "outside gradient")
        trial.finish_step()
    if paths:  # Reading the state of a frozen root is part of `train.frozen_units`.
        trial.forward()
    else:
        trial.check_state()


@clause("train.reduction_hook", Level.OPTIONAL, needs=[Capability.REDUCTION_HOOK])
@min_world_size(2)
@each_strategy
def test_reduction_hook(fsdp_world: World, strategy: Strategy) -> None:
    """A reduction hook must get each unit's local gradients, unscaled, and what it leaves must
    become the gradients, with no further reduction or division."""
    trial = exact_trial(fsdp_world, strategy=strategy)
    factor, sums = 1, fsdp_world.adapter.gradient_reduction == "sum"

    def scaled_mean(grads: Tensor, shard: Tensor | None, group: dist.ProcessGroup) -> None:
        dist.all_reduce(grads, group=group)
        grads.div_(1 if sums else group.size()).mul_(factor)
        if shard is not None:
            shard.copy_(grads.chunk(group.size())[group.rank()])

    trial.sharded.reduce_with(scaled_mean)

    exact_steps(trial)
    factor = -3
    trial.backward(trial.forward(), loss=total)
    expected = {name: factor * grad for name, grad in trial.reference.grads().items()}
    assert_same_tensors(trial.sharded.full_grads(), expected, "the hook's gradients are not used")
