"""compile: a compiled model must behave as the same model does without."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fsdp_conformance.harness import (
    Capability,
    Compile,
    Effect,
    Level,
    Trial,
    World,
    clause,
    min_world_size,
    momentum,
    precondition,
)
from fsdp_conformance.models.stack import Layer, Recomputed, Stack
from fsdp_conformance.suites._cases import LOW, LOW_WIDE, cases, optional
from fsdp_conformance.suites._compiling import (
    assert_compiled,
    require_compiler,
    without_recompiling,
)
from fsdp_conformance.suites._footprint import Footprint, Phase
from fsdp_conformance.suites._gradients import LOCAL, SYNC, accumulate
from fsdp_conformance.suites._racing import Loop, assert_race_free
from fsdp_conformance.suites._saving import (
    SHARDED,
    WHOLE,
    Checkpoint,
    advance,
    assert_identical,
    assert_resumes,
    stranger,
)
from fsdp_conformance.suites._training import end_step, evaluate, step_by

each_scope = cases("plan", units=Compile(), whole=Compile(whole=True))
each_inductor_scope = cases(
    "plan", units=Compile(backend="inductor"), whole=Compile(whole=True, backend="inductor")
)

DEPTH, WIDTH = 3, 7
UNITS = Stack.units(DEPTH)
PLAIN = partial(Stack, DEPTH, WIDTH, 3)
AROUND = partial(Recomputed, DEPTH, WIDTH, 3)


class Broken(Layer):
    """Its graph breaks between two uses of its weight."""

    def forward(self, input: Tensor) -> Tensor:
        y = super().forward(input)
        torch._dynamo.graph_break()
        return functional.linear(y, self.weight)


def with_breaks() -> nn.Module:
    model = PLAIN()
    model[1] = Broken(WIDTH)
    return model


VARIANTS = {
    "plain": (PLAIN, None),
    "bf16": (PLAIN, LOW_WIDE),
    "checkpoint_inside": (partial(PLAIN, checkpointed=True), None),
    "checkpoint_around": (AROUND, None),
    "graph_break": (with_breaks, None),
}


def compiled_trial(
    world: World, plan: Compile, model: Callable[[], nn.Module] = PLAIN, **more: Any
) -> Trial:
    recipe = world.recipe(model, UNITS, compile=plan, **more)
    world.require(*recipe.needs())
    require_compiler(world, plan)
    return world.trial(recipe)


def train_compiled(world: World, plan: Compile, variant: tuple[Any, ...]) -> None:
    __tracebackhide__ = True
    model, precision = variant
    trial = compiled_trial(world, plan, model, precision=precision)
    first = LOCAL if world.supports(Capability.NO_SYNC) else SYNC
    for passes in ([SYNC], [first, SYNC]):
        accumulate(trial, *passes)
        end_step(trial)
    trial.check_state()
    if not (plan.whole and model is AROUND):  # That is `compile.checkpointed_units`.
        assert_compiled(plan, trial.probe.modules.items())


def compiled_footprint(world: World, plan: Compile, **more: Any) -> Footprint:
    __tracebackhide__ = True
    require_compiler(world, plan)
    layers: list[tuple[str, nn.Module]] = []

    def note(model: Stack) -> nn.Module:
        layers.extend(model.named_children())
        return model

    footprint = Footprint(world, prepare=note, compile=plan, **more)
    assert_compiled(plan, layers)
    return footprint


def assert_compiled_peaks(world: World, plan: Compile) -> None:
    __tracebackhide__ = True
    footprint = compiled_footprint(world, plan)
    footprint.assert_sharded_training()
    footprint.assert_holds(Phase.EVALUATION_PEAK, 1)


def assert_compiled_race_free(world: World, plan: Compile) -> None:
    __tracebackhide__ = True
    require_compiler(world, plan)

    def program(loop: Loop) -> None:
        loop.backward()
        assert_compiled(plan, loop.probe.modules.items())

    assert_race_free(world, program, compile=plan)


@optional("compile.training", uses=[Capability.NO_SYNC])
@each_scope
@cases("variant", **VARIANTS)
def test_training(fsdp_world: World, plan: Compile, variant: tuple[Any, ...]) -> None:
    """With its units compiled, or compiled as a whole, a model must train and accumulate correctly,
    also under mixed precision, with activation checkpointing inside its units or around them, and
    with a graph break inside a unit."""
    train_compiled(fsdp_world, plan, variant)


@clause(
    "compile.checkpointed_units",
    Level.RECOMMENDED,
    needs=[Capability.COMPILED_MODEL],
    since="0.2.2",
)
def test_checkpointed_units(fsdp_world: World) -> None:
    """In a model that is compiled as a whole, units should run compiled even where a checkpoint is
    around them, as they do without sharding."""
    plan = Compile(whole=True)
    trial = compiled_trial(fsdp_world, plan, AROUND)

    trial.train(1)

    assert_compiled(plan, trial.probe.modules.items())


@optional("compile.shapes")
@each_scope
def test_shapes(fsdp_world: World, plan: Compile) -> None:
    """A compiled model must follow batches whose size differs by step and by rank, and must
    evaluate with each step's new weights."""
    world = fsdp_world
    trial = compiled_trial(world, plan)

    for step in range(3):
        x = torch.randn(2 + step + step * world.rank, WIDTH, generator=world.generator(step))
        step_by(trial, partial(trial.forward, x))
        if step:
            evaluate(trial)

    trial.check_state()
    assert_compiled(plan, trial.probe.modules.items())


class Dropping(nn.Module):
    """Dropout between two gains, in a checkpoint. The plain models are told the mask."""

    def __init__(self) -> None:
        super().__init__()
        self.before, self.after = (nn.Parameter(1 + torch.rand(63)) for _ in range(2))
        self.eager_calls = 0

    def forward(self, x: Tensor, kept: Tensor | None) -> Tensor:
        y: Tensor = checkpoint(self._compute, x, kept, use_reentrant=False)
        return y

    def _compute(self, x: Tensor, kept: Tensor | None) -> Tensor:
        if not torch.compiler.is_compiling():
            self.eager_calls += 1
        x = x * self.before
        return (functional.dropout(x) if kept is None else 2 * x * kept.to(x)).tanh() * self.after


class WithDropout(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(1 + torch.rand(63))
        self.inner = Dropping()

    def forward(self, x: Tensor, kept: Tensor | None = None) -> Tensor:
        y: Tensor = self.inner(x * self.gain, kept)
        return y


@optional("compile.dropout", effect=Effect.WRONG_RESULT)
@each_scope
def test_dropout(fsdp_world: World, plan: Compile) -> None:
    """Where a compiled checkpoint recomputes dropout, backward must use the forward's mask, and
    each forward must draw a new one."""
    world, masks = fsdp_world, []
    require_compiler(world, plan)
    trial = world.trial(world.recipe(WithDropout, ["inner"], compile=plan))

    def drawing(x: Tensor) -> Tensor:
        output: Tensor = trial.sharded.forward(x)
        masks.append(output.detach().cpu() != 0)
        return output

    def told(model: nn.Module, x: Tensor) -> Any:
        return model(x, masks[-1])

    calls: list[Callable[..., Any]] = [drawing]
    calls += [partial(told, side.model) for side in (trial.reference, trial.baseline)]
    for step in range(2):
        x = 0.1 + torch.rand(63, generator=world.generator(step)) / 4
        step_by(trial, partial(trial.call_each, calls, x))

    precondition(not masks[0].all(), "dropout drops something")
    assert not masks[0].equal(masks[1]), "two forwards drew the same mask"
    assert_compiled(plan, trial.probe.modules.items())


@optional("compile.steady_state", uses=[Capability.NO_SYNC])
@each_scope
def test_steady_state(fsdp_world: World, plan: Compile) -> None:
    """After two steps on batches of one shape, further steps must compile nothing, also where they
    go in and out of `no_sync`."""
    trial = compiled_trial(fsdp_world, plan, optimizer=momentum)
    first = LOCAL if fsdp_world.supports(Capability.NO_SYNC) else SYNC

    def train(steps: int) -> None:
        for _ in range(steps):
            accumulate(trial, first, SYNC)
            trial.step()
            trial.zero_grad()

    train(2)

    with without_recompiling():
        train(3)

    assert_compiled(plan, trial.probe.modules.items())


@optional("compile.memory")
@min_world_size(2)
@each_scope
def test_memory(fsdp_world: World, plan: Compile) -> None:
    """A compiled model must keep to the bounds of `memory.peaks`: no graph may keep a copy of
    gathered parameters for backward."""
    assert_compiled_peaks(fsdp_world, plan)


@optional("compile.memory_checkpointing")
@min_world_size(2)
@each_scope
def test_memory_checkpointing(fsdp_world: World, plan: Compile) -> None:
    """A compiled model must keep to the bounds of `memory.checkpointing`."""
    footprint = compiled_footprint(
        fsdp_world, plan, wide_batch=True, checkpointed=True, evaluates=False
    )

    footprint.assert_sharded_training()


@optional("compile.memory_mixed_precision", needs=[Capability.MIXED_PRECISION])
@min_world_size(2)
@each_scope
def test_memory_mixed_precision(fsdp_world: World, plan: Compile) -> None:
    """A compiled model must keep to the bounds of `memory.mixed_precision`."""
    footprint = compiled_footprint(
        fsdp_world, plan, precision=LOW, dtype=torch.bfloat16, evaluates=False
    )

    footprint.assert_mixed_precision()


@optional("compile.streams")
@min_world_size(2)
@each_scope
def test_streams(fsdp_world: World, plan: Compile) -> None:
    """Training and accumulation of a compiled model must be free of races."""
    assert_compiled_race_free(fsdp_world, plan)


@optional("compile.state", effect=Effect.LOST_STATE)
@each_scope
@cases("way", whole=WHOLE, sharded=SHARDED)
def test_state(fsdp_world: World, tmp_path: Path, plan: Compile, way: Checkpoint) -> None:
    """A compiled model's state must have the plain model's names. Its checkpoints, whole or
    sharded, must load into a model that is not compiled, and that one's into a compiled model that
    has already run."""
    world = fsdp_world
    world.require(*way.needs)
    trial = compiled_trial(world, plan, optimizer=momentum)
    compiled = trial.sharded
    advance(trial)
    if way is WHOLE:
        assert_identical(compiled.state_dict(), trial.check_state(), "wrong state dict")

    for name, target in (
        ("there", stranger(world, PLAIN, UNITS, optimizer=momentum)),
        ("back", compiled),
    ):
        way.save(trial.sharded, tmp_path / name)
        way.load(target, tmp_path / name)
        assert_resumes(world, trial, target, exactly=False)

    assert_compiled(plan, trial.probe.modules.items())


@pytest.fixture
def one_compiler() -> Iterator[None]:
    """Each rank would start a pool of its own, which outlives the case."""
    from torch._inductor import config

    with config.patch(compile_threads=1):
        yield


@optional("compile.inductor", uses=[Capability.NO_SYNC], extended=True)
@each_inductor_scope
@pytest.mark.usefixtures("one_compiler")
@cases("variant", **{name: VARIANTS[name] for name in ("plain", "bf16", "checkpoint_inside")})
def test_inductor(fsdp_world: World, plan: Compile, variant: tuple[Any, ...]) -> None:
    """`compile.training` must hold with inductor's kernels too."""
    train_compiled(fsdp_world, plan, variant)


@optional("compile.inductor_memory", extended=True)
@min_world_size(2)
@each_inductor_scope
@pytest.mark.usefixtures("one_compiler")
def test_inductor_memory(fsdp_world: World, plan: Compile) -> None:
    """`compile.memory` must hold with inductor's kernels too."""
    assert_compiled_peaks(fsdp_world, plan)


@optional("compile.inductor_streams", extended=True)
@min_world_size(2)
@each_inductor_scope
@pytest.mark.usefixtures("one_compiler")
def test_inductor_streams(fsdp_world: World, plan: Compile) -> None:
    """`compile.streams` must hold with inductor's kernels too."""
    assert_compiled_race_free(fsdp_world, plan)
