"""Gathering parameters, state dicts and checkpoints."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.runtime.zero.partition_parameters import GatheredParameters, ZeroParamStatus
from torch import Tensor

from fsdp_conformance.adapters.deepspeed.engine import Engine
from fsdp_conformance.harness import Capability, Refused, Situation, SummonRequest, Wording

CAPABILITIES = (
    Capability.LOCAL_PARAMETERS,
    Capability.SUMMON,
    Capability.SUMMON_UNIT,
    Capability.SUMMON_NON_RECURSIVE,
    Capability.SUMMON_WRITEBACK,
    Capability.SUMMON_COMPUTE_COPY,
    Capability.SUMMON_IN_PASS,
    Capability.RANK0_STATE_DICT,
    Capability.LOAD_STATE_DICT,
    Capability.PARTIAL_STATE,
    Capability.BROADCAST_LOAD,
    Capability.SHARDED_CHECKPOINT,
    Capability.RESHARD_UNITS,
    Capability.RESHARD_WORLD,
)
WORDING = {Situation.STATE_MISMATCH: Wording(RuntimeError, r"Error\(s\) in loading state_dict")}
SHIMS = (
    "loading a plain model's state ends with refresh_fp32_params, as load_checkpoint does",
    "the trainable state is module_state_dict's, read inside GatheredParameters, since the "
    "library's consolidated one reaches rank 0 alone",
    "a checkpoint of another world size goes through ds_to_universal, and load_universal is on "
    "for that load alone",
)

_TAG = "checkpoint"
_UNIVERSAL_TAG = "universal"


def _make_universal(directory: Path) -> None:
    arguments = Namespace(
        input_folder=str(directory / _TAG),
        output_folder=str(directory / _UNIVERSAL_TAG),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=False,
    )
    ds_to_universal.main(arguments)


class State(Engine):
    def _managed(self, unit: str) -> list[Any]:
        """The parameters at or below `unit` that lie in no unit inside it."""
        units = self.recipe.units
        paths = ("", *units) if isinstance(units, tuple) else dict(self.model.named_modules())
        if unit not in paths:
            raise KeyError(unit)

        def owner(name: str) -> str:
            return max((path for path in paths if name.startswith(f"{path}.")), key=len, default="")

        return [weight for name, weight in self.model.named_parameters() if owner(name) == unit]

    def local_parameters(self, unit: str = "") -> list[Tensor]:
        return [self._held(weight).detach() for weight in self._managed(unit)]

    def _held(self, weight: Any) -> Any:
        if weight.ds_status == ZeroParamStatus.AVAILABLE:
            return weight
        if not self.has_master(weight):
            return weight.ds_tensor
        # safe_get_local_fp32_param would copy an offloaded master to the device.
        return self.optimizer._get_fp32_opt_state_partition(weight, release_swap_buffers=True)[0]

    def summon(self, request: SummonRequest) -> AbstractContextManager[object]:
        below = self.model.get_submodule(request.unit).parameters()
        context: AbstractContextManager[object] = GatheredParameters(
            below if request.recurse else self._managed(request.unit),
            modifier_rank=0 if request.writeback else None,
        )
        return context

    def rank0_state_dict(self) -> dict[str, Any]:
        if (precision := self.recipe.options.precision) and precision.param:
            raise Refused("the library gathers a state dict for one rank only in the low precision")
        # This is what save_16bit_model writes. Without mixed precision it is in fp32.
        return dict(self.engine._zero3_consolidated_16bit_state_dict() or {})

    def trainable_state_dict(self) -> dict[str, Any]:
        if (precision := self.recipe.options.precision) and precision.param:
            raise Refused("the library gathers a state dict only in the low precision")
        with GatheredParameters([each for each in self.model.parameters() if each.requires_grad]):
            return dict(self.engine.module_state_dict(exclude_frozen_parameters=True))

    def load_partial_state(self, state: Mapping[str, Tensor]) -> None:
        self._load(state, strict=False)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._load(state, strict=True)

    def load_from_rank0(self, state: Mapping[str, Tensor]) -> None:
        self._load(state, strict=self.recipe.group.rank() == 0)

    def _load(self, state: Mapping[str, Tensor], strict: bool) -> None:
        self.engine.load_module_state_dict({"module": state}, strict=strict, fetch_z3_params=True)
        self.optimizer.refresh_fp32_params()

    def save_shards(self, directory: Path, optimizer: bool) -> None:
        # The weights lie in the optimizer's files, so those are written in any case.
        self.engine.save_checkpoint(str(directory), _TAG)

    def load_shards(self, directory: Path, optimizer: bool) -> None:
        group = self.recipe.group
        savers = len(list((directory / _TAG).glob("*_optim_states.pt")))
        universal = savers not in (0, group.size())
        if universal:
            if group.rank() == 0:
                _make_universal(directory)
            dist.barrier(group)
        tag = _UNIVERSAL_TAG if universal else _TAG
        # A user would set this in the config, knowing which checkpoint the job starts from.
        self.engine._config.load_universal_checkpoint = universal
        try:
            self.engine.load_checkpoint(str(directory), tag, load_module_only=not optimizer)
        finally:
            self.engine._config.load_universal_checkpoint = False
