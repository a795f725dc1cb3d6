"""finetune: frozen weights beside trainable ones, and a second model beside the first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Pass,
    Precision,
    Situation,
    Trial,
    World,
    adam,
    adamw,
    clause,
    momentum,
    pairwise,
)
from fsdp_conformance.models.gains import Gain
from fsdp_conformance.models.lora import Lora
from fsdp_conformance.models.scripted import Caller
from fsdp_conformance.suites._cases import OFFLOADS, Arguments, cases, each_casting, total
from fsdp_conformance.suites._checks import copies
from fsdp_conformance.suites._gradients import PRECISIONS
from fsdp_conformance.suites._saving import (
    Checkpoint,
    assert_identical,
    assert_resumes,
    each_checkpoint,
    reseeded,
    resume,
    stranger,
    trained,
)
from fsdp_conformance.suites._training import (
    evaluate,
    frozen,
    modules_of,
    on_meta,
    partly_frozen_trial,
    step_by,
    train_by,
)

BF16 = torch.bfloat16
WRAPPINGS = {"blocks": Lora.UNITS, "apart": (*Lora.UNITS, *Lora.UPDATES)}
"""The updates lie in their blocks' units, beside frozen weights, or in units of their own."""

each_wrapping = cases("units", **WRAPPINGS)


def sharing(units: Sequence[str], **_: object) -> list[Capability]:
    """For `uses`: what a wrapping asks for."""
    return [Capability.PARTLY_FROZEN] * (units == Lora.UNITS)


def lora_uses(units: Sequence[str], reentrant: bool | None, **_: object) -> list[Capability]:
    return sharing(units) + [Capability.REENTRANT_CHECKPOINT] * bool(reentrant)


def over_trainable(parameters: Iterable[Any]) -> torch.optim.Optimizer:
    """An optimizer that never hears of the frozen parameters."""
    return momentum([each for each in parameters if isinstance(each, dict) or each.requires_grad])


def lora_trial(world: World, units: Sequence[str], model: Any = Lora, **more: Any) -> Trial:
    world.require(*sharing(units))
    return partly_frozen_trial(world, model, units, optimizer=over_trainable, **more)


@clause("finetune.lora", Level.OPTIONAL, uses=lora_uses, since="0.2.1")
@pairwise(
    units=WRAPPINGS,
    precision=PRECISIONS,
    reentrant={"stored": None, "recomputed": False, "reentrant": True},
    offload=OFFLOADS,
)
def test_lora(
    fsdp_world: World,
    units: Sequence[str],
    precision: Precision | None,
    reentrant: bool | None,
    offload: bool,
) -> None:
    """LoRA must train and evaluate, with its updates in their blocks' units or in their own, under
    mixed precision, activation checkpointing and offload. No input requires a gradient, the root is
    wholly frozen, and the optimizer has only the trainable parameters."""
    fsdp_world.require(*lora_uses(units, reentrant))
    build = partial(Lora, reentrant=reentrant)
    trial = lora_trial(fsdp_world, units, build, precision=precision, cpu_offload=offload)
    train_by(trial, trial.forward)
    evaluate(trial)


@clause("finetune.low_base", Level.OPTIONAL, uses=sharing, since="0.2.1")
@each_casting
@each_wrapping
def test_low_base(fsdp_world: World, units: Sequence[str], options: Arguments) -> None:
    """With frozen weights in bf16, LoRA's updates must be trained in fp32 and the frozen weights
    must stay as they are, or the mix of dtypes must be refused."""
    fsdp_world.require(*sharing(units))
    recipe = fsdp_world.recipe(partial(Lora, BF16), units, optimizer=over_trainable, **options)
    with fsdp_world.may_refuse(Situation.MIXED_DTYPES):
        trial = fsdp_world.trial(recipe)
        trial.computes_in(BF16)
        for _ in range(2):
            step_by(trial, trial.forward)
            trial.realign()


class _Three(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return torch.cat([gain(input) for gain in self])


@clause("finetune.mixed_dtypes", Level.OPTIONAL, needs=[Capability.PARTLY_FROZEN], since="0.2.1")
@cases("kinds", low_first="LTF", low_last="TFL", frozen_first="FLT")
def test_mixed_dtypes(fsdp_world: World, kinds: str) -> None:
    """In one unit, a frozen bf16 parameter must not make its fp32 neighbours pass through bf16,
    whether those are trainable or frozen and in whichever order they come, or the mix of dtypes
    must be refused."""
    world = fsdp_world

    def gain(kind: str) -> nn.Module:
        module = Gain().requires_grad_(kind == "T")
        module.w.detach().add_(2**-12)  # bf16 drops this.
        return module.bfloat16() if kind == "L" else module

    with world.may_refuse(Situation.MIXED_DTYPES):
        trial = world.trial(world.recipe(lambda: _Three(*map(gain, kinds))), exact=True)
        for _ in range(2):
            x = torch.full((5,), world.size * (world.rank + 1.0))
            trial.backward(trial.forward(x), loss=total)
            trial.finish_step()
        trial.check_state()


@clause(
    "finetune.from_meta",
    Level.OPTIONAL,
    needs=[Capability.META_INIT, Capability.LOAD_STATE_DICT],
    uses=sharing,
    since="0.2.1",
)
@each_casting
@each_wrapping
def test_from_meta(fsdp_world: World, units: Sequence[str], options: Arguments) -> None:
    """LoRA that is built on the meta device, sharded, and then loaded, must train its updates and
    nothing else."""
    world = fsdp_world
    world.require(*sharing(units))

    def pretrained() -> nn.Module:
        return Lora(BF16).float()

    recipe = world.recipe(on_meta(pretrained), units, optimizer=adamw, meta_init=True, **options)
    trial = world.trial(recipe, reference=pretrained)
    trial.frozen_dtypes = not options

    trial.sharded.load_state_dict(trial.recipe.model().state_dict())

    train_by(trial, trial.forward)


@clause("finetune.resume", Level.OPTIONAL, uses=sharing, effect=Effect.LOST_STATE, since="0.2.1")
@each_checkpoint
@each_wrapping
def test_resume(
    fsdp_world: World, tmp_path: Path, units: Sequence[str], checkpoint: Checkpoint
) -> None:
    """A checkpoint, whole or sharded, must restore LoRA's frozen weights, its updates, and an
    optimizer that has only those."""
    fsdp_world.require(*sharing(units))
    resume(fsdp_world, checkpoint, tmp_path, Lora, units=units, optimizer=over_trainable)


@clause(
    "finetune.resume_after_freezing",
    Level.RECOMMENDED,
    needs=[Capability.FREEZE_LATER],
    effect=Effect.LOST_STATE,
    since="0.2.1",
)
@each_checkpoint
def test_resume_after_freezing(fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint) -> None:
    """A checkpoint should keep the optimizer's state of a unit that was trained and then frozen, so
    that the unit goes on from there when it is thawed after resuming."""
    world = fsdp_world
    world.require(*checkpoint.needs)
    trial = trained(world, optimizer=adam)
    resumed = stranger(world, optimizer=adam)
    for each in (trial.sharded, resumed):
        each.set_trainable("head", False)

    checkpoint.save(trial.sharded, tmp_path)
    checkpoint.load(resumed, tmp_path)

    for each in (trial.sharded, resumed):
        each.set_trainable("head", True)
    assert_resumes(world, trial, resumed)


@clause(
    "finetune.updates_alone",
    Level.OPTIONAL,
    needs=[Capability.PARTIAL_STATE],
    uses=sharing,
    effect=Effect.LOST_STATE,
    since="0.2.1",
)
@each_wrapping
def test_updates_alone(fsdp_world: World, units: Sequence[str]) -> None:
    """The trainable state of LoRA must be its updates and nothing else. Loaded into another model,
    it must replace those, and leave that model's frozen weights alone."""
    world = fsdp_world
    trial = lora_trial(world, units)
    other = lora_trial(world, units, reseeded(world, Lora))
    trial.train(1)
    expected = {name: each for name, each in trial.check_state().items() if ".update." in name}

    state = copies(trial.sharded.trainable_state_dict())
    assert_identical(state, expected, "wrong trainable state")
    other.sharded.load_partial_state(state)

    other.expect(expected)
    other.train(1)


@clause(
    "finetune.merge",
    Level.OPTIONAL,
    needs=[Capability.SUMMON, Capability.SUMMON_WRITEBACK],
    uses=sharing,
    effect=Effect.LOST_STATE,
    since="0.2.1",
)
@each_wrapping
def test_merge(fsdp_world: World, units: Sequence[str]) -> None:
    """When LoRA's updates are added to the frozen weights in a summon, the model must then compute
    without them what it computed with them."""
    trial = lora_trial(fsdp_world, units)
    trial.train(1)
    adapted = [trial.probe.modules[path] for path in Lora.ADAPTED]

    with fsdp_world.summon(trial.sharded, writeback=True), torch.no_grad():
        weights = trial.probe.parameters()
        for path in Lora.ADAPTED:
            update = weights[f"{path}.update.up"] @ weights[f"{path}.update.down"]
            weights[f"{path}.base.weight"].add_(update)

    for each in adapted:
        vars(each)["enabled"] = False
    evaluate(trial)  # The plain models still add theirs.


@clause("finetune.own_reference", Level.OPTIONAL, uses=sharing, since="0.2.1")
@each_casting
@each_wrapping
def test_own_reference(fsdp_world: World, units: Sequence[str], options: Arguments) -> None:
    """LoRA must be able to run without its updates and without gradients, before and after each
    forward of training, as it does where it is its own reference model."""
    trial = lora_trial(fsdp_world, units, **options)
    adapted = [modules[path] for modules in modules_of(trial) for path in Lora.ADAPTED]

    def without_updates() -> None:
        for each in adapted:
            each.enabled = False
        with torch.no_grad():
            trial.forward()
        for each in adapted:
            each.enabled = True

    def forward() -> Pass:
        without_updates()
        done = trial.forward()
        without_updates()
        return done

    train_by(trial, forward)


def _through(first: Trial, second: Trial) -> Pass:
    """One forward of each, the second on the first's output."""
    done = first.forward()
    models: list[Any] = [second.sharded.forward, second.reference.model, second.baseline.model]
    outputs = [model(output) for model, output in zip(models, done.outputs, strict=True)]
    second.check(outputs, "output of the second model")
    return Pass(done.inputs, outputs)


@clause("finetune.second_model", Level.RECOMMENDED, since="0.2.1")
@each_casting
@cases("role", teacher="teacher", critic="critic")
def test_second_model(fsdp_world: World, role: str, options: Arguments) -> None:
    """A second sharded model should be usable between a forward of the first and its backward: as a
    teacher without gradients, or as a critic through whose frozen units the gradient flows.

    The second keeps one trainable parameter that it never uses, since some libraries need one."""
    world = fsdp_world

    def build() -> nn.Module:
        model = frozen(Caller, ["weight", "bias", "a", "b"])()
        model.add_module("spare", Gain())
        return model

    trial = world.trial(world.recipe(Caller, Caller.UNITS, **options))
    second = partly_frozen_trial(world, world.seeded(build, 1), (*Caller.UNITS, "spare"), **options)

    def forward() -> Pass:
        if role == "critic":
            return _through(trial, second)
        done = trial.forward()
        evaluate(second)
        return done

    train_by(trial, forward)
    evaluate(second)
