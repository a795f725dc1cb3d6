"""A real model: training and resuming. `call` has its generation, and `finetune` its LoRA."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from fsdp_conformance.harness import (
    Level,
    Precision,
    World,
    adamw,
    clause,
    pairwise,
)
from fsdp_conformance.models.decoder import Decoder
from fsdp_conformance.suites._cases import LOW_WIDE
from fsdp_conformance.suites._saving import (
    Checkpoint,
    each_checkpoint,
    resume,
)
from fsdp_conformance.suites._training import train_by


@clause("train.decoder", Level.OPTIONAL, since="0.2.1")
@pairwise(
    tied={"untied": False, "tied": True},
    precision={"fp32": None, "bf16+fp32": LOW_WIDE},
    reentrant={"stored": None, "recomputed": False},
)
def test_decoder(
    fsdp_world: World, tied: bool, precision: Precision | None, reentrant: bool | None
) -> None:
    """A decoder in the manner of Llama must train under AdamW: with a head that is tied to its
    embedding, under mixed precision, and with its blocks checkpointed."""
    build = partial(Decoder, tied, reentrant)
    recipe = fsdp_world.recipe(build, Decoder.UNITS, optimizer=adamw, precision=precision)
    trial = fsdp_world.trial(recipe)
    train_by(trial, trial.forward, 3)


@clause("state.resume_decoder", Level.OPTIONAL, since="0.2.1")
@each_checkpoint
def test_resume_decoder(fsdp_world: World, tmp_path: Path, checkpoint: Checkpoint) -> None:
    """A checkpoint, whole or sharded, must restore that decoder with its tied head, and leave its
    unsaved frequencies alone."""
    build = partial(Decoder, tied=True)
    resume(fsdp_world, checkpoint, tmp_path, build, units=Decoder.UNITS, optimizer=adamw)
