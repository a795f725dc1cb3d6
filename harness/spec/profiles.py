"""The uses for which a library is judged one by one."""

from __future__ import annotations

from enum import StrEnum


class Profile(StrEnum):
    TRAINING = "training"
    MEMORY = "memory"
    MIXED_PRECISION = "mixed-precision"
    CHECKPOINTING = "checkpointing"
    FINE_TUNING = "fine-tuning"
    OFFLOAD = "offload"
    HYBRID = "hybrid"
    META_INIT = "meta-init"
    WRAPPER_API = "wrapper-api"
    IRREGULAR = "irregular"
    PARALLEL = "parallel"
    COMPILE = "compile"
    SUBCLASS = "subclass"


class ProfileStatus(StrEnum):
    MET = "met"
    NOT_MET = "not-met"
    BLOCKED = "blocked"
    """Its cases fail only for findings that count against a more basic profile."""
    NOT_OFFERED = "not-offered"
    INCOMPLETE = "incomplete"
