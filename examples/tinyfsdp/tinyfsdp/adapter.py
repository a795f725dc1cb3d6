"""tinyfsdp's adapter for the conformance suite."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import Tensor

import tinyfsdp
from fsdp_conformance.harness import (
    Adapter,
    Capability,
    Precision,
    Recipe,
    ShardedModule,
    Situation,
    SummonRequest,
    Wording,
)


def _on_cpu(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in named.items()}


class TinySharded(ShardedModule):
    def __init__(self, recipe: Recipe) -> None:
        precision = recipe.options.precision or Precision()
        self.model = tinyfsdp.ShardedModel(
            recipe.model(),
            recipe.unit_paths(),
            recipe.group,
            recipe.device,
            precision.param,
            precision.reduce,
        )
        super().__init__(self.model.module, recipe)

    def full_state(self) -> dict[str, Tensor]:
        return _on_cpu(self.model.state_dict())

    def full_grads(self) -> dict[str, Tensor]:
        return _on_cpu(self.model.gradients())

    # Each method below belongs to a declared capability.

    def summon(self, request: SummonRequest) -> AbstractContextManager[object]:
        return self.model.summon(request.unit, request.recurse, request.writeback)

    def local_parameters(self, unit: str = "") -> list[Tensor]:
        return list(self.model.units[unit].shards)

    def clip_grad_norm(self, max_norm: float, norm_type: float) -> Tensor:
        return self.model.clip_grad_norm(max_norm, norm_type)

    def state_dict(self) -> dict[str, Any]:
        return self.model.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.model.load_state_dict(state)


class TinyAdapter(Adapter):
    name = "tinyfsdp"
    version = tinyfsdp.__version__
    deviations = Path(__file__).with_name("deviations.toml")
    capabilities = frozenset(
        {
            Capability.LOCAL_PARAMETERS,
            Capability.FREES_ROOT,
            Capability.ROOT_MODULE,
            Capability.SUBGROUP,
            Capability.MESH,
            Capability.UNIT_PARAMETER_GROUPS,
            Capability.PARAMETER_GROUPS,
            Capability.PARTLY_FROZEN,
            Capability.FREEZE_LATER,
            Capability.LATE_OPTIMIZER,
            Capability.CLIP,
            Capability.STATE_DICT,
            Capability.LOAD_STATE_DICT,
            Capability.SUMMON,
            Capability.SUMMON_UNIT,
            Capability.SUMMON_NON_RECURSIVE,
            Capability.SUMMON_WRITEBACK,
            Capability.NO_DEFAULT_SYNC,
            Capability.CPU_TRAINING,
            Capability.LOW_MEMORY_START,
            Capability.LOW_PRECISION_MASTERS,
            Capability.MIXED_PRECISION,
            Capability.CASTS_INPUTS,
            Capability.REDUCE_DTYPE,
            Capability.AUTOCAST,
        }
    )
    wording: Mapping[Situation, Wording] = {
        Situation.SUMMON_IN_FORWARD: Wording(RuntimeError, "cannot summon during"),
        Situation.SUMMON_IN_BACKWARD: Wording(RuntimeError, "cannot summon during"),
        Situation.TIED_ACROSS_UNITS: Wording(ValueError, "tied across units"),
        Situation.MIXED_DTYPES: Wording(ValueError, "must have one dtype"),
        Situation.COPY: Wording(RuntimeError, "cannot be copied"),
        Situation.STATE_MISMATCH: Wording(RuntimeError, r"Error\(s\) in loading state_dict"),
    }

    def shard(self, recipe: Recipe) -> TinySharded:
        return TinySharded(recipe)
