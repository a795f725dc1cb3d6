"""Hugging Face accelerate, over FSDP2 or FSDP1."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import accelerate
import torch
from accelerate.utils.constants import FSDP_MODEL_NAME
from torch import Tensor

from fsdp_conformance.adapters.accelerate import preparing, process
from fsdp_conformance.adapters.accelerate.sharded import OverFsdp1, OverFsdp2
from fsdp_conformance.adapters.torch_fsdp1 import TorchOrigParamsAdapter
from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2BasedAdapter
from fsdp_conformance.harness import AdapterSettings, Capability, Loop, Recipe, Situation, Wording

_ON_BOTH = {
    *(Capability.CLASS_POLICY, Capability.SIZE_POLICY, Capability.OWN_POLICIES),
    *(Capability.IGNORED_MODULES, Capability.KEEPS_ROOT_GATHERED, Capability.SHARD_GRAD_OP),
    *(Capability.NO_DEFAULT_SYNC, Capability.LOW_MEMORY_START, Capability.CPU_OFFLOAD),
    *(Capability.MIXED_PRECISION, Capability.REDUCE_DTYPE, Capability.CASTS_INPUTS),
    *(Capability.LOW_PRECISION_MASTERS, Capability.LOSS_SCALING),
    *(Capability.ACTIVATION_CHECKPOINTING, Capability.RANK0_LOADING, Capability.WHOLE_CHECKPOINT),
    Capability.FIT,
}
_ON_FSDP1 = {
    *(Capability.NO_SHARD, Capability.BUFFER_DTYPE, Capability.SYNC_MODULE_STATES),
    *(Capability.PREFETCH_OFF, Capability.BACKWARD_PREFETCH, Capability.FORWARD_PREFETCH),
    Capability.GRADIENT_BUFFER,
}
_UNMATCHED = {Situation.UNMATCHED_POLICY: Wording(ValueError, "not find the transformer layer")}
_FLAT = {Situation.UNSUITED_OPTIMIZER: Wording(ValueError, "must be a 2D matrix")}
"""Muon is built before the shards are, so it refuses them in its first step."""


@dataclass(frozen=True)
class AccelerateSettings(AdapterSettings):
    fsdp_version: Literal[1, 2] = 2


class AccelerateAdapter(Fsdp2BasedAdapter):
    name = "accelerate"
    version = accelerate.__version__
    settings: AccelerateSettings = AccelerateSettings()
    deviations = Path(__file__).with_name("deviations.toml")
    capabilities = frozenset({*Fsdp2BasedAdapter.capabilities, *_ON_BOTH})
    cpu_backend = True
    cuda_on_sim = True

    def __init__(self) -> None:
        self._fsdp1 = TorchOrigParamsAdapter() if self.settings.fsdp_version == 1 else None
        if self._fsdp1:
            self.underlying, self.wording = self._fsdp1, {**self._fsdp1.wording, **_FLAT}
            self.precision_bundles = preparing.FSDP1_BUNDLES
        self.capabilities |= (
            _ON_FSDP1 if self._fsdp1 else {Capability.HYBRID, Capability.CLIP_VALUE}
        )
        self.wording = {**self.wording, **_UNMATCHED}

    def shims(self, device_type: str) -> Sequence[str]:
        return [*process.shims(device_type), *preparing.shims(self.settings.fsdp_version)]

    def reset_library(self) -> None:
        process.reset()

    def shard(self, recipe: Recipe) -> OverFsdp1 | OverFsdp2:
        return self._prepare(recipe, accumulate=1)

    def _prepare(self, recipe: Recipe, accumulate: int) -> OverFsdp1 | OverFsdp2:
        prepared = preparing.prepare(recipe, self.settings.fsdp_version, accumulate)
        return OverFsdp1(self._fsdp1, prepared) if self._fsdp1 else OverFsdp2(prepared)

    def fit(self, recipe: Recipe, loop: Loop) -> dict[str, Tensor]:
        sharded = self._prepare(recipe, loop.accumulate)
        accelerator, model = sharded.accelerator, sharded.module
        if loop.resume_from:
            accelerator.load_state(loop.resume_from)
        for batch in loop.batches:
            with accelerator.accumulate(model):
                accelerator.backward(loop.loss(model(*batch)))
                if accelerator.sync_gradients and loop.max_norm:
                    accelerator.clip_grad_norm_(model.parameters(), loop.max_norm)
                if accelerator.sync_gradients and loop.max_value:
                    accelerator.clip_grad_value_(model.parameters(), loop.max_value)
                sharded.step()
                sharded.zero_grad()
        if loop.save_to:
            accelerator.save_state(loop.save_to)
        state = sharded.full_state()
        sharded.close()
        return state

    def read_whole(self, directory: Path) -> dict[str, Tensor]:
        state: dict[str, Tensor] = torch.load(directory / f"{FSDP_MODEL_NAME}.bin")
        return state
