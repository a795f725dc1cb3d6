"""What the harness can see of a case, beside its capabilities. Each departs from plain training."""

from __future__ import annotations

from enum import StrEnum


class Circumstance(StrEnum):
    FROZEN = "frozen"
    TIED = "tied"
    UNUSED = "unused"
    SMALL_PARAMETER = "small-parameter"
    BATCH_NORM = "batch-norm"
    ROOT_ONLY = "root-only"
    OPTIMIZER_STATE = "stateful-optimizer"
    ADAM = "adam"
    WEIGHT_DECAY = "weight-decay"
    FP16 = "fp16"
    BF16 = "bf16"
    ACCUMULATION = "accumulation"
    REUSE = "reuse"
    EVALUATION = "evaluation"
    RECOMPUTATION = "recomputation"
    LOADING = "loading"


PHRASES = {
    Circumstance.FROZEN: "a frozen parameter",
    Circumstance.TIED: "a tied parameter",
    Circumstance.UNUSED: "a parameter that gets no gradient",
    Circumstance.SMALL_PARAMETER: "a parameter with fewer rows than there are ranks",
    Circumstance.BATCH_NORM: "a batch norm",
    Circumstance.ROOT_ONLY: "no unit but the root",
    Circumstance.OPTIMIZER_STATE: "an optimizer with state",
    Circumstance.ADAM: "Adam or AdamW",
    Circumstance.WEIGHT_DECAY: "weight decay",
    Circumstance.FP16: "parameters cast to fp16",
    Circumstance.BF16: "parameters cast to bf16",
    Circumstance.ACCUMULATION: "several backward passes before a step",
    Circumstance.REUSE: "a module that runs again before its backward",
    Circumstance.EVALUATION: "a forward without gradients",
    Circumstance.RECOMPUTATION: "activation checkpointing",
    Circumstance.LOADING: "state that is loaded or written back",
}
"""Each goes on from "these cases have"."""
