"""Initialisation, state dicts and checkpoints."""

from __future__ import annotations

from typing import Any

from fsdp_conformance.adapters.torch_like.tree import Tree
from fsdp_conformance.harness import Capability, Recipe, Situation, Wording

CAPABILITIES = (Capability.STATE_DICT, Capability.META_INIT)
WORDING: dict[Situation, Wording] = {}


def init_arguments(recipe: Recipe) -> dict[str, Any]:
    """The constructor's arguments that concern a model on the meta device."""
    return {}


class State(Tree):
    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self.module.state_dict()
        return state
