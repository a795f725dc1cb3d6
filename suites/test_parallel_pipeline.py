"""parallel: pipelines whose stages are sharded."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdp_conformance.harness import (
    Axis,
    Capability,
    Effect,
    Pipeline,
    Recipe,
    Schedule,
    Strategy,
    Trial,
    World,
    adam,
    precondition,
    probe_forward,
    world_size,
)
from fsdp_conformance.models.divided import Stages
from fsdp_conformance.suites._cases import LOW_WIDE, Arguments, cases, optional
from fsdp_conformance.suites._meshes import SUBMESH, on_mesh
from fsdp_conformance.suites._racing import assert_no_race
from fsdp_conformance.suites._saving import assert_identical, blaming_the_optimizer
from fsdp_conformance.suites._training import end_step

PIPELINE = [Capability.PIPELINE_PARALLEL, *SUBMESH]
pytestmark = world_size(4)

MICROBATCHES = 4
PLANS = {each.value: Pipeline(each, MICROBATCHES) for each in Schedule}
USUAL = PLANS[Schedule.ONE_F_ONE_B]


def staged_recipe(world: World, plan: Pipeline = USUAL, nested: bool = True, **more: Any) -> Recipe:
    count = 4 if plan.schedule.interleaves else 2
    model, units = partial(Stages, count, 3 * MICROBATCHES), Stages.units(count) * nested
    return world.recipe(model, units, pipeline=plan, **on_mesh(world, pipeline=2), **more)


def squared_error(output: Tensor, targets: Tensor) -> Tensor:
    wide = torch.promote_types(output.dtype, torch.float32)
    return (output.to(wide) - targets.to(wide)).square().mean()


def run_schedule(trial: Trial) -> None:
    """Collective: one batch through the pipeline and the plain models, with its losses compared."""
    __tracebackhide__ = True
    recipe = trial.recipe
    dtype = recipe.options.precision.param if recipe.options.precision else None
    batch = [each.to(dtype or each.dtype) for each in trial.batch()]

    def loss(output: Tensor, targets: Tensor) -> Tensor:
        return squared_error(output, targets) * trial.loss_factor

    inputs, targets = trial.baseline.place(batch)
    losses: list[list[Tensor]] = [[*trial.sharded.run_schedule(inputs, targets, loss)], [], []]
    for micro in zip(*(each.chunk(MICROBATCHES) for each in batch), strict=True):
        for side, found in zip((trial.reference, trial.baseline), losses[1:], strict=True):
            inputs, targets = side.place(micro)
            found.append(loss(side.model(inputs), targets))
        trial.backward_reference([found[-1] / MICROBATCHES for found in losses[1:]])
    assert recipe.mesh is not None
    if recipe.mesh.get_local_rank(Axis.PIPELINE.value) == 1:
        trial.check(losses, "losses")


def train(trial: Trial, steps: int = 3) -> None:
    __tracebackhide__ = True
    for _ in range(steps):
        run_schedule(trial)
        end_step(trial)
    trial.check_state()


@optional("parallel.pipeline", needs=PIPELINE)
@cases("nested", flat=False, nested=True)
@cases("plan", **PLANS)
def test_pipeline(fsdp_world: World, plan: Pipeline, nested: bool) -> None:
    """Under each schedule, with stages on 2 ranks and each sharded over 2, every microbatch's loss
    and every stage's gradients must be right over several steps, with and without units inside the
    stages."""
    train(fsdp_world.trial(staged_recipe(fsdp_world, plan, nested)))


def note_passes(events: list[tuple[str, str]], model: nn.Module) -> None:
    """When each stage's first layer runs, and gets the gradients of its result and its weight."""

    def forward(stage: str, layer: Any, x: Tensor) -> Tensor:
        weight = layer.weight.view_as(layer.weight)
        y = functional.linear(x, weight, layer.bias).clone()
        events.append((stage, "forward"))
        if y.requires_grad:
            weight.register_hook(lambda _: events.append((stage, "weight")))
            y.register_hook(lambda _: events.append((stage, "backward")))
        return y

    for stage, layers in model.named_children():
        first = layers.get_submodule("0")
        probe_forward(first, partial(forward, stage, first))


@optional("parallel.pipeline_order", needs=PIPELINE, effect=Effect.WASTE)
@cases("plan", **PLANS)
def test_order(fsdp_world: World, plan: Pipeline) -> None:
    """The schedule that was asked for must be the one that runs, and each rank must run just the
    stages that it was dealt. Under GPipe the last stage has all microbatches in flight at once, and
    under the others it must have at most half. Under the zero-bubble schedule, some later stage
    must put off the gradient of a weight."""
    events: list[tuple[str, str]] = []
    recipe = staged_recipe(fsdp_world, plan, nested=False)
    trial = fsdp_world.trial(recipe, prepare=partial(note_passes, events))
    train(trial, 1)  # The first run may have further passes, to find shapes.
    events.clear()

    run_schedule(trial)

    ranks = fsdp_world.gather(events)
    assert recipe.mesh is not None
    stages = [name for name, _ in trial.reference.model.named_children()]
    dealt = stages[recipe.mesh.get_local_rank(Axis.PIPELINE.value) :: 2]
    if (run := sorted({stage for stage, _ in events})) != dealt:
        raise AssertionError(f"this rank was dealt the stages {dealt}, and runs {run}")
    last = max(stage for stage, _ in ranks[-1])
    changes = [{"forward": 1, "backward": -1}.get(what, 0) for at, what in ranks[-1] if at == last]
    most = max(accumulate(changes))
    allowed = [MICROBATCHES] if plan.schedule == Schedule.GPIPE else range(MICROBATCHES // 2 + 1)
    assert most in allowed, (
        f"the last stage has {most} microbatches in flight under {plan.schedule}"
    )
    if plan.schedule == Schedule.ZERO_BUBBLE:
        assert any(
            what == "weight" and at != "0" and before != (at, "backward")
            for each in ranks
            for before, (at, what) in pairwise(each)
        ), "every weight's gradient is computed with that of its input"


@optional("parallel.pipeline_options", needs=PIPELINE)
@cases("options", bf16={"precision": LOW_WIDE}, grad_op={"strategy": Strategy.GRAD_OP})
@cases("plan", **{name: PLANS[name] for name in (Schedule.ONE_F_ONE_B, Schedule.INTERLEAVED)})
def test_options(fsdp_world: World, plan: Pipeline, options: Arguments) -> None:
    """Stages must train under mixed precision, and without resharding after forward."""
    trial = fsdp_world.trial(staged_recipe(fsdp_world, plan, **options))

    train(trial, 2)


@optional("parallel.pipeline_frees", needs=PIPELINE, effect=Effect.WASTE)
@cases("plan", **{name: PLANS[name] for name in (Schedule.ONE_F_ONE_B, Schedule.INTERLEAVED)})
def test_frees(fsdp_world: World, plan: Pipeline) -> None:
    """A stage may stay gathered through its microbatches, but must be freed when the schedule
    ends."""
    trial = fsdp_world.trial(staged_recipe(fsdp_world, plan), watch=True)

    for _ in range(2):
        run_schedule(trial)
        gathered = sorted(trial.probe.gathered())
        assert not gathered, f"after the schedule, the modules {gathered} are still gathered"
        trial.finish_step()

    precondition(bool(trial.probe.used_parameters()), "the probes saw this rank's stages")


@optional("parallel.pipeline_clip", needs=[*PIPELINE, Capability.CLIP])
def test_clip(fsdp_world: World) -> None:
    """The norm for clipping must span all stages."""
    trial = fsdp_world.trial(staged_recipe(fsdp_world))

    run_schedule(trial)
    precondition(trial.clip(0.05, 2.0) > 0.075, "the norm is well above the limit")

    trial.finish_step()
    trial.check_state()


@optional("parallel.pipeline_streams", needs=PIPELINE)
@cases("plan", **{name: PLANS[name] for name in (Schedule.ONE_F_ONE_B, Schedule.INTERLEAVED)})
def test_streams(fsdp_world: World, plan: Pipeline) -> None:
    """A step after one run of a schedule, or after two, must be free of races."""
    world = fsdp_world

    def run() -> Callable[[], dict[str, Tensor]]:
        recipe = staged_recipe(world, plan)
        model: Any = recipe.model()
        batch = model.batch(world.generator(coordinate=recipe.group.rank()))
        inputs, targets = (each.to(world.device) for each in batch)
        sharded = world.shard(recipe)
        for runs in (1, 2):
            for _ in range(runs):
                sharded.run_schedule(inputs, targets, squared_error)
            sharded.step()
            sharded.zero_grad()
        return sharded.full_state

    assert_no_race(world, run)


@optional(
    "parallel.pipeline_checkpoint",
    needs=[*PIPELINE, Capability.SHARDED_CHECKPOINT],
    effect=Effect.LOST_STATE,
)
def test_checkpoint(fsdp_world: World, tmp_path: Path) -> None:
    """One sharded checkpoint must restore all stages and their optimizers."""
    trial = fsdp_world.trial(staged_recipe(fsdp_world, optimizer=adam))
    train(trial, 2)
    saved = trial.sharded.full_state()
    trial.sharded.save_shards(tmp_path, optimizer=True)

    trial.sharded = fsdp_world.shard(trial.recipe)
    trial.sharded.load_shards(tmp_path, optimizer=True)

    assert_identical(trial.sharded.full_state(), saved, "wrong state after loading")
    run_schedule(trial)
    trial.finish_step()
    with blaming_the_optimizer():
        trial.check_state()
