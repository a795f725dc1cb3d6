"""torch's `fully_shard`, also known as FSDP2."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.fsdp._fully_shard._fully_shard import get_cls_to_fsdp_cls
from torch.distributed.tensor import DTensor

from fsdp_conformance.adapters import torch_parallel
from fsdp_conformance.adapters._built_in import BuiltInAdapter
from fsdp_conformance.adapters._dtensors import KEPT_APART, kept_apart
from fsdp_conformance.adapters.torch_fsdp2 import gradients, passes, state, tunings, units
from fsdp_conformance.harness import (
    Adapter,
    AdapterSettings,
    Capability,
    Prefetch,
    Recipe,
    Refused,
    Situation,
    Wording,
    Wrapping,
)


def _is_plain(weight: Tensor) -> bool:
    return not isinstance(weight, DTensor)


class Fsdp2Sharded(gradients.Gradients, passes.Passes, state.State, torch_parallel.SplitContext):
    """A model whose units were changed in place."""


@dataclass(frozen=True)
class Fsdp2Settings(AdapterSettings):
    reshard_after_forward: bool | None = None
    """For every unit, unless a case asks for another strategy. None frees all but the root."""


class Fsdp2Adapter(BuiltInAdapter):
    name = "torch-fsdp2"
    settings: Fsdp2Settings = Fsdp2Settings()
    version = str(torch.__version__)
    deviations = Path(__file__).with_name("deviations.toml")
    wording: Mapping[Situation, Wording] = {
        **state.WORDING,
        Situation.MIXED_DTYPES: Wording(AssertionError, "uniform original parameter dtype"),
        Situation.TIED_ACROSS_UNITS: Wording(ValueError, "already managed by another FSDP group"),
        Situation.UNUSUAL_PARAMETER: Wording(
            (ValueError, NotImplementedError), "support (scalar|non-contiguous) parameters"
        ),
        Situation.OUTSIDE_UNIT: Wording(RuntimeError, r"got mixed torch\.Tensor and DTensor"),
        Situation.INNER_UNIT_CALLED: Wording(RuntimeError, "through the root module first"),
        Situation.COPY: Wording(AssertionError, "FSDP does not support deepcopy"),
        Situation.UNSUITED_OPTIMIZER: Wording(NotImplementedError, "not have a sharding strategy"),
    }
    capabilities = frozenset(
        {
            Capability.WRAP,
            Capability.CLASS_POLICY,
            Capability.IGNORED_MODULES,
            Capability.LOCAL_PARAMETERS,
            Capability.KEEPS_ROOT_GATHERED,
            Capability.UNWRAPPED_ROOT,
            Capability.UNIT_GROUPS,
            Capability.UNIT_OPTIONS,
            Capability.JOINED_UNITS,
            Capability.ROOT_MODULE,
            Capability.FORWARD_METHODS,
            Capability.TUNINGS,
            Capability.SUBGROUP,
            Capability.MESH,
            Capability.SHARD_GRAD_OP,
            Capability.HYBRID,
            Capability.BACKWARD_PREFETCH,
            Capability.FORWARD_PREFETCH,
            Capability.UNIT_PARAMETER_GROUPS,
            Capability.PARAMETER_GROUPS,
            Capability.PARTLY_FROZEN,
            Capability.FREEZE_LATER,
            Capability.LATE_OPTIMIZER,
            Capability.REENTRANT_CHECKPOINT,
            Capability.NO_DEFAULT_SYNC,
            Capability.MOVES_INPUTS,
            Capability.CPU_TRAINING,
            Capability.LOW_MEMORY_START,
            Capability.LOW_PRECISION_MASTERS,
            Capability.CPU_OFFLOAD,
            Capability.MIXED_PRECISION,
            Capability.CASTS_INPUTS,
            Capability.REDUCE_DTYPE,
            Capability.OUTPUT_DTYPE,
            Capability.UNCAST_INPUTS,
            Capability.AUTOCAST,
            *units.CAPABILITIES,
            *passes.CAPABILITIES,
            *gradients.CAPABILITIES,
            *state.CAPABILITIES,
        }
    )

    def __init__(self) -> None:
        if self._usual().get("reshard_after_forward"):
            kept = set(self.capabilities) - {Capability.KEEPS_ROOT_GATHERED}
            self.capabilities = frozenset({*kept, Capability.FREES_ROOT})

    def _usual(self) -> dict[str, bool]:
        """The arguments of `fully_shard` that the settings stand for."""
        # A subclass may have settings of its own in their place.
        chosen = getattr(self.settings, "reshard_after_forward", None)
        return {} if chosen is None else {"reshard_after_forward": chosen}

    def shims(self, device_type: str) -> Sequence[str]:
        return [
            "a class policy is the usual loop over modules, since the library has no policies",
            KEPT_APART,
            *state.SHIMS,
            *gradients.SHIMS,
            *units.SHIMS,
        ]

    def tunings(self, recipe: Recipe) -> Sequence[str]:
        return tunings.suited(recipe)

    def reset_library(self) -> None:
        """It keeps each class that it has made for a module, so a failed case would cost ranks."""
        get_cls_to_fsdp_cls().clear()

    def shard(self, recipe: Recipe) -> Fsdp2Sharded:
        model = recipe.model()
        units.shard_all(model, recipe, **self._usual())
        state.materialise(model, recipe)
        tunings.configure(model, recipe)
        for path, _, name in (each.rpartition(".") for each in recipe.methods):
            register_fsdp_forward_method(model.get_submodule(path), name)
        if recipe.options.prefetch == Prefetch.FORWARD:
            made = [module for module in model.modules() if isinstance(module, FSDPModule)]
            for unit, following in pairwise(made):
                unit.set_modules_to_forward_prefetch([following])
        if (compile := recipe.options.compile) and compile.whole:
            model = cast(nn.Module, torch.compile(model, backend=compile.backend))
        return self.manage(model, recipe)

    def wrap(self, module: nn.Module, wrapping: Wrapping) -> nn.Module:
        if wrapping.options.compile:
            raise Refused("the adapter compiles only what it shards from a recipe")
        units.shard_one(module, wrapping, None, None, **self._usual())
        return module

    def manage(self, root: nn.Module, recipe: Recipe) -> Fsdp2Sharded:
        if recipe.ignored:
            recipe = replace(recipe, optimizer=kept_apart(recipe.optimizer, _is_plain))
        sharded = Fsdp2Sharded(root, recipe)
        sharded.reshard_after_forward = self._usual().get("reshard_after_forward")
        return sharded


class Fsdp2BasedAdapter(Adapter):
    """A base for a library that calls `fully_shard` for its users.

    Write `shard`, and return an `Fsdp2Sharded` of the model. It declares what holds for any model
    that `fully_shard` has sharded, so add each option of a recipe that `shard` passes on. The set
    never grows.
    """

    underlying: Adapter | None = Fsdp2Adapter()
    wording = Fsdp2Adapter.wording
    capabilities: AbstractSet[Capability] = frozenset(
        {
            *(Capability.LOCAL_PARAMETERS, Capability.ROOT_MODULE, Capability.MOVES_INPUTS),
            *(Capability.UNIT_PARAMETER_GROUPS, Capability.PARAMETER_GROUPS),
            *(Capability.PARTLY_FROZEN, Capability.FREEZE_LATER, Capability.REENTRANT_CHECKPOINT),
            *(Capability.NO_SYNC, Capability.CLIP, Capability.AUTOCAST),
            *(Capability.STATE_DICT, Capability.RANK0_STATE_DICT, Capability.LOAD_STATE_DICT),
            *(Capability.OPTIMIZER_STATE, Capability.SHARDED_CHECKPOINT, Capability.RESHARD_UNITS),
        }
    )

    def shims(self, device_type: str) -> Sequence[str]:
        return state.SHIMS[:1]
