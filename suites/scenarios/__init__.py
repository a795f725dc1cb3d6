"""Generated scenarios: a model, a wrapping, options and steps. Pasted tests import these names."""

from fsdp_conformance.models.trees import Node
from fsdp_conformance.suites.scenarios.language import (
    Accumulate,
    Action,
    Backward,
    Clip,
    Discard,
    Evaluate,
    Forward,
    Freeze,
    Halve,
    Load,
    Move,
    Save,
    Scenario,
    Step,
    Summon,
)
from fsdp_conformance.suites.scenarios.playing import play

__all__ = [
    "Accumulate",
    "Action",
    "Backward",
    "Clip",
    "Discard",
    "Evaluate",
    "Forward",
    "Freeze",
    "Halve",
    "Load",
    "Move",
    "Node",
    "Save",
    "Scenario",
    "Step",
    "Summon",
    "play",
]
