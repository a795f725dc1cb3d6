"""Lightning's FSDP strategy, through Fabric and through the Trainer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import lightning
import torch
from torch import Tensor

from fsdp_conformance.adapters.lightning import fabric, strategy, trainer
from fsdp_conformance.adapters.torch_fsdp1 import TorchOrigParamsAdapter
from fsdp_conformance.harness import Adapter, Capability, Loop, LoopAdapter, Recipe

_TORCH = TorchOrigParamsAdapter()


class _Lightning(Adapter):
    version = lightning.__version__
    deviations = Path(__file__).with_name("deviations.toml")
    underlying = _TORCH
    precision_bundles = strategy.BUNDLES
    wording = _TORCH.wording
    cuda_on_sim = True

    def shims(self, device_type: str) -> Sequence[str]:
        return strategy.shims(device_type)

    def reset_library(self) -> None:
        strategy.reset()


class FabricAdapter(_Lightning):
    name = "lightning"
    capabilities = frozenset({*strategy.CAPABILITIES, *fabric.CAPABILITIES})

    def shims(self, device_type: str) -> Sequence[str]:
        return [*super().shims(device_type), *fabric.SHIMS]

    def shard(self, recipe: Recipe) -> fabric.FabricSharded:
        return fabric.FabricSharded(_TORCH, recipe)

    def fit(self, recipe: Recipe, loop: Loop) -> dict[str, Tensor]:
        return fabric.fit(self.shard(recipe), loop)

    def read_whole(self, directory: Path) -> dict[str, Tensor]:
        state: dict[str, Tensor] = torch.load(directory / strategy.CHECKPOINT)["model"]
        return state


class TrainerAdapter(_Lightning, LoopAdapter):
    name = "lightning-trainer"
    capabilities = frozenset({*strategy.CAPABILITIES, Capability.CLIP_VALUE})

    def fit(self, recipe: Recipe, loop: Loop) -> dict[str, Tensor]:
        return trainer.fit(_TORCH, recipe, loop)

    def read_whole(self, directory: Path) -> dict[str, Tensor]:
        return trainer.of_the_model(torch.load(directory / strategy.CHECKPOINT)["state_dict"])
