"""DeepSpeed's ZeRO stage 3."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import deepspeed

from fsdp_conformance.adapters.deepspeed import config, process, state
from fsdp_conformance.harness import Adapter, Capability, Recipe, Situation, Wording


class DeepSpeedSharded(state.State):
    """An engine, which owns the model and its optimizer."""


class DeepSpeedAdapter(Adapter):
    name = "deepspeed"
    version = str(deepspeed.__version__)
    deviations = Path(__file__).with_name("deviations.toml")
    cuda_on_sim = True
    wording: Mapping[Situation, Wording] = state.WORDING
    capabilities = frozenset(
        {
            Capability.ALWAYS_POLICY,
            Capability.SUBGROUP,
            Capability.GRADIENT_BUFFER,
            Capability.UNIT_PARAMETER_GROUPS,
            Capability.PARAMETER_GROUPS,
            Capability.PARTLY_FROZEN,
            Capability.REENTRANT_CHECKPOINT,
            Capability.SYNC_MODULE_STATES,
            *config.CAPABILITIES,
            *state.CAPABILITIES,
        }
    )

    def shims(self, device_type: str) -> Sequence[str]:
        return [
            "the library gathers each module by itself, whichever units are listed",
            *config.SHIMS,
            *state.SHIMS,
            *process.shims(device_type),
        ]

    def shard(self, recipe: Recipe) -> DeepSpeedSharded:
        return DeepSpeedSharded(recipe)
