"""fairscale's FullyShardedDataParallel."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import fairscale
from torch import nn

from fsdp_conformance.adapters.fairscale import wrapping as wrappers
from fsdp_conformance.adapters.fairscale.gradients import Gradients
from fsdp_conformance.adapters.fairscale.state import State
from fsdp_conformance.harness import Adapter, Capability, Recipe, Situation, Wording, Wrapping


class FairscaleSharded(Gradients, State):
    """A tree of fairscale's wrappers."""


class FairscaleAdapter(Adapter):
    name = "fairscale"
    version = fairscale.__version__
    deviations = Path(__file__).with_name("deviations.toml")
    cuda_on_sim = True

    capabilities = frozenset(
        {
            Capability.WRAP,
            Capability.REWRAP,
            Capability.SIZE_POLICY,
            Capability.CLASS_POLICY,
            Capability.ALWAYS_POLICY,
            Capability.LOCAL_PARAMETERS,
            Capability.FLAT_LAYOUT,
            Capability.KEEPS_ROOT_GATHERED,
            Capability.UNWRAPPED_ROOT,
            Capability.UNIT_GROUPS,
            Capability.UNIT_OPTIONS,
            Capability.SUBGROUP,
            Capability.MESH,
            Capability.ROOT_MODULE,
            Capability.TUNINGS,
            Capability.SHARD_GRAD_OP,
            Capability.PREFETCH_OFF,  # It never prefetches.
            Capability.UNIT_PARAMETER_GROUPS,
            Capability.PARAMETER_GROUPS,
            Capability.PARTLY_FROZEN,
            Capability.FREEZE_LATER,
            Capability.LATE_OPTIMIZER,
            Capability.REENTRANT_CHECKPOINT,
            Capability.NO_SYNC,
            Capability.CLIP,
            Capability.GRADIENT_DIVISOR,
            Capability.STATE_DICT,
            Capability.RANK0_STATE_DICT,
            Capability.LOAD_STATE_DICT,
            Capability.OPTIMIZER_STATE,
            Capability.SHARDED_CHECKPOINT,
            Capability.SUMMON,
            Capability.SUMMON_UNIT,
            Capability.SUMMON_NON_RECURSIVE,
            Capability.SUMMON_WRITEBACK,
            Capability.CPU_INIT,
            Capability.NO_DEFAULT_SYNC,
            Capability.LOW_MEMORY_START,
            Capability.LOW_PRECISION_MASTERS,
            Capability.CPU_OFFLOAD,
            Capability.MIXED_PRECISION,
            Capability.CASTS_INPUTS,
            Capability.REDUCE_DTYPE,
            Capability.BUFFER_DTYPE,
            Capability.AUTOCAST,
            Capability.LOSS_SCALING,
            Capability.BATCH_NORM_FULL_PRECISION,
        }
    )
    wording = {  # noqa: RUF012 - the base class declares it a read-only mapping
        Situation.SUMMON_IN_FORWARD: Wording(ValueError, "current state is TrainingState.FORWARD"),
        Situation.SUMMON_IN_BACKWARD: Wording(ValueError, "current state is TrainingState.BACK"),
        Situation.STATE_MISMATCH: Wording(RuntimeError, r"Error\(s\) in loading state_dict"),
        Situation.CONVERSION: Wording(TypeError, "unexpected keyword argument 'assign'"),
    }

    def shims(self, device_type: str) -> Sequence[str]:
        return [
            *wrappers.SETTINGS,
            "the whole optimizer state, which only the first rank gets, is broadcast to the others",
        ]

    def shard(self, recipe: Recipe) -> FairscaleSharded:
        return self.manage(wrappers.shard(recipe), recipe)

    def tunings(self, recipe: Recipe) -> Sequence[str]:
        return list(wrappers.TUNINGS)

    def wrap(self, module: nn.Module, wrapping: Wrapping) -> nn.Module:
        return wrappers.wrap(module, wrapping)

    def manage(self, root: nn.Module, recipe: Recipe) -> FairscaleSharded:
        return FairscaleSharded(root, recipe)
