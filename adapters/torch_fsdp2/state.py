"""Initialisation, state dicts and checkpoints."""

from __future__ import annotations

from torch import nn

from fsdp_conformance.adapters.torch_fsdp2.tree import Tree
from fsdp_conformance.harness import Capability, Recipe, Situation, Wording

CAPABILITIES: tuple[Capability, ...] = ()
WORDING: dict[Situation, Wording] = {}


def materialise(model: nn.Module, recipe: Recipe) -> None:
    """After sharding: give a model on the meta device its memory and its values."""


class State(Tree):
    pass
