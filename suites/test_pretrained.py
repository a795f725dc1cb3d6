"""Real models: transformers' Llama, T5 and Qwen3 with experts, and that Llama under peft's LoRA."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.harness import Capability, Level, World, adamw, clause
from fsdp_conformance.suites._cases import LOW, cases
from fsdp_conformance.suites._pretrained import FAMILIES, LORA, Family
from fsdp_conformance.suites._saving import Checkpoint, each_checkpoint, resume
from fsdp_conformance.suites._training import partly_frozen_trial, train_by

each_family = cases("family", **FAMILIES)


def uses(family: Family, way: tuple[Capability, ...] = (), **_: object) -> list[Capability]:
    return [*way, *[Capability.PARTLY_FROZEN] * (family is LORA)]


@clause("train.transformers", Level.OPTIONAL, uses=uses, since="0.2.1", extended=True)
@cases("recomputed", stored=False, recomputed=True)
@each_family
def test_training(fsdp_world: World, family: Family, recomputed: bool) -> None:
    """The Llama, T5 and mixture of experts of transformers, and LoRA by peft, must train with their
    layers as units, with and without their own activation checkpointing."""
    fsdp_world.require(*uses(family))

    def build() -> Any:
        model: Any = family.build()
        if recomputed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    trial = fsdp_world.trial(fsdp_world.recipe(build, family.units, optimizer=adamw))
    trial.train(2)


@clause(
    "precision.transformers",
    Level.OPTIONAL,
    needs=[Capability.MIXED_PRECISION],
    uses=uses,
    since="0.2.1",
    extended=True,
)
@cases("family", **{name: each for name, each in FAMILIES.items() if name != "experts"})
def test_mixed_precision(fsdp_world: World, family: Family) -> None:
    """Those models must train in bf16 too.

    The experts are left out, since a rounding may send a token to another."""
    fsdp_world.require(*uses(family))
    trial = partly_frozen_trial(fsdp_world, family.build, family.units, precision=LOW)
    train_by(trial, trial.forward)


@clause("state.resume_transformers", Level.OPTIONAL, uses=uses, since="0.2.1", extended=True)
@each_checkpoint
@each_family
def test_resume(fsdp_world: World, tmp_path: Path, family: Family, checkpoint: Checkpoint) -> None:
    """A checkpoint, whole or sharded, must restore each of those models and its optimizer."""
    fsdp_world.require(*uses(family))
    resume(fsdp_world, checkpoint, tmp_path, family.build, units=family.units, optimizer=adamw)


def _generate(generate: Any, words: Tensor, mask: Tensor, *_: Tensor) -> Any:
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = generate(input_ids=words, attention_mask=mask, max_new_tokens=3, **settings)
    return result.sequences, torch.stack(result.logits)


BY_METHOD = (Capability.FORWARD_METHODS,)


@clause("call.transformers_generate", Level.OPTIONAL, uses=uses, since="0.2.1", extended=True)
@cases("way", method=BY_METHOD, summon=(Capability.SUMMON, Capability.SUMMON_NON_RECURSIVE))
@each_family
def test_generate(fsdp_world: World, family: Family, way: tuple[Capability, ...]) -> None:
    """Between steps, their `generate` must give the plain model's words and logits, as a registered
    method or in a summon of the root."""
    world = fsdp_world
    world.require(*uses(family, way))
    methods = ("generate",) * (way == BY_METHOD)
    trial = world.trial(world.recipe(family.build, family.units, methods=methods))
    models: list[Any] = [trial.model, trial.reference.model, trial.baseline.model]
    calls = [model.generate for model in models]
    if methods:
        calls[0] = partial(trial.sharded.call_method, "generate")
    trial.train(1)

    trial.set_mode(False)
    with nullcontext() if methods else world.summon(trial.sharded, recurse=False):
        trial.call_each([partial(_generate, each) for each in calls])
    trial.set_mode(True)

    trial.train(1)
