"""DeepSpeed's ZeRO stage 3.

Capabilities that the library comes close to, and why they are not declared:

| capability       | what the library has instead                                                  |
|------------------|-------------------------------------------------------------------------------|
| META_INIT        | `zero.Init` encloses a constructor or takes real weights, but no meta model.  |
| HYBRID           | MiCS has been removed. hpZ only adds a second copy of the weights to gather.  |
| CLASS_POLICY     | A leaf class swallows the units inside it, and all other modules stay units.  |
| AUTOCAST         | The engine overrides the caller's autocast with what its config fixed.        |
| CLIP             | `step` clips, by the 2-norm and a limit from the config. No call does.        |
| OPTIMIZER_STATE  | One moment of one parameter can be read or set, but no step count or setting. |
| ROOT_MODULE      | The engine's parameters are empty, and the optimizer steps flat copies.       |
| FORWARD_METHODS  | Submodules gather themselves, but no method can be made to gather its own.    |
| JOINED_UNITS     | A leaf module is gathered with all below it, but siblings cannot be joined.   |
| UNIT_OPTIONS     | `keep_in_fp32_modules` names weights for fp32. The stage is the engine's.     |
| UNSHARD          | `GatheredParameters` is a summon: it waits, and frees as its block ends.      |
| KEEP_GATHERED    | The config fixes which parameters persist, for all passes alike.              |
| RECOVERY         | `empty_partition_cache` frees parameters, but not a bucket of gradients.      |
| GRADIENT_DIVISOR | `gradient_predivide_factor` is multiplied back after the reduction.           |
| SUMMON_GRADS     | `safe_get_full_grad` returns one gradient. A summon shows none.               |
| INITIAL_STATE    | Rank 0's state can be loaded, but not into a meta model.                      |
| CPU_TRAINING     | The CPU can be the accelerator, but only for the whole process.               |
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import deepspeed

from fsdp_conformance.adapters.deepspeed import config, process, state, tunings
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
            Capability.MESH,
            Capability.GRADIENT_BUFFER,
            Capability.UNIT_PARAMETER_GROUPS,
            Capability.PARAMETER_GROUPS,
            Capability.PARTLY_FROZEN,
            Capability.FREEZE_LATER,
            Capability.LOW_MEMORY_START,
            Capability.REENTRANT_CHECKPOINT,
            Capability.SYNC_MODULE_STATES,
            *config.CAPABILITIES,
            *state.CAPABILITIES,
        }
    )

    def shims(self, device_type: str) -> Sequence[str]:
        return [
            "the library gathers each module by itself, whichever units are listed",
            "zero.Init(module=...) shards the model before the engine gets it, except under mixed "
            "precision, where the engine has to cast it first",
            *config.SHIMS,
            *state.SHIMS,
            *process.shims(device_type),
        ]

    def tunings(self, recipe: Recipe) -> Sequence[str]:
        return list(tunings.SETTINGS)

    def shard(self, recipe: Recipe) -> DeepSpeedSharded:
        return DeepSpeedSharded(recipe)
