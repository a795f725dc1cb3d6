"""Initialisation, state dicts and checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdp_conformance.adapters._checkpoints import ShardedCheckpoints
from fsdp_conformance.adapters.torch_like.tree import Tree
from fsdp_conformance.adapters.torch_like.tunings import Tuning
from fsdp_conformance.harness import Capability, Recipe, Situation, StateKind, Wording

CAPABILITIES = (
    Capability.STATE_DICT,
    Capability.RANK0_STATE_DICT,
    Capability.LOAD_STATE_DICT,
    Capability.OPTIMIZER_STATE,
    Capability.SHARDED_CHECKPOINT,
    Capability.RESHARD_WORLD,
    Capability.RESHARD_UNITS,
    Capability.STATE_DICT_CONFIG,
    Capability.META_INIT,
    Capability.DEFERRED_INIT,
)
WORDING = {
    Situation.STATE_MISMATCH: Wording(RuntimeError, r"Error\(s\) in loading state_dict"),
    Situation.WRONG_STATE_CONFIG: Wording(RuntimeError, "Expected state_dict_config of type"),
}
SHIMS = ("sharded checkpoints go through torch.distributed.checkpoint and its state_dict helpers",)

_TYPES = {"full": "FULL_STATE_DICT", "sharded": "SHARDED_STATE_DICT"}
_CONFIGS = {"full": "FullStateDictConfig", "sharded": "ShardedStateDictConfig"}


def init_arguments(recipe: Recipe) -> dict[str, Any]:
    """The constructor's arguments that concern a model on the meta device."""
    if (initialise := recipe.initialise) is None:
        return {}

    def materialise(module: nn.Module) -> None:
        initialise(module.to_empty(device=recipe.device, recurse=False))

    return {"param_init_fn": materialise}


class State(Tree, ShardedCheckpoints):
    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self.module.state_dict()
        return state

    def rank0_state_dict(self) -> dict[str, Any]:
        with self.fsdp.state_dict_type(
            self.module,
            self._type("full"),
            self._config("full", offload_to_cpu=True, rank0_only=True),
        ):
            return self.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.module.load_state_dict(state)

    def load_partial_state(self, state: Mapping[str, Tensor]) -> None:
        self.module.load_state_dict(state, strict=False)

    def optimizer_state(self) -> dict[str, Any]:
        read = self.fsdp.optim_state_dict
        if self.recipe.options.tuning == Tuning.TRANSFORMER_POLICY:
            read = partial(self.fsdp.full_optim_state_dict, rank0_only=False)
        state: dict[str, Any] = read(self.module, self.optimizer, group=self.recipe.group)
        return state

    def load_optimizer_state(self, state: Mapping[str, Any]) -> None:
        fsdp, model, optimizer, group = self.fsdp, self.module, self.optimizer, self.recipe.group
        if self.recipe.options.tuning == Tuning.TRANSFORMER_POLICY:
            given = None if group.rank() else state
            mine = fsdp.scatter_full_optim_state_dict(given, model, optim=optimizer, group=group)
        else:
            mine = fsdp.optim_state_dict_to_load(model, optimizer, state, group=group)
        optimizer.load_state_dict(mine)

    def save_shards(self, directory: Path, optimizer: bool) -> None:
        if not self._is_local():
            return super().save_shards(directory, optimizer)
        directory.mkdir(exist_ok=True)
        with self._local_state():
            shards = [self.module.state_dict(), self.optimizer.state_dict()]
        torch.save(shards, directory / f"{dist.get_rank()}.pt")

    def load_shards(self, directory: Path, optimizer: bool) -> None:
        if not self._is_local():
            return super().load_shards(directory, optimizer)
        model, moments = torch.load(directory / f"{dist.get_rank()}.pt", weights_only=False)
        with self._local_state():
            self.module.load_state_dict(model)
        if optimizer:
            self.optimizer.load_state_dict(moments)

    def _is_local(self) -> bool:
        """The local state dict holds flat parameters, and knows no mesh."""
        flat = not (self.adapter.use_orig_params or self.recipe.options.replicas)
        return flat and self.recipe.options.tuning == Tuning.LAMBDA_POLICY

    def _local_state(self) -> Any:
        kind = self.adapter.lookup("StateDictType").LOCAL_STATE_DICT
        return self.fsdp.state_dict_type(self.module, kind)

    def configure_state_dict(self, kind: StateKind, config: StateKind) -> None:
        self.fsdp.set_state_dict_type(self.module, self._type(kind), self._config(config))

    def _type(self, kind: StateKind) -> Any:
        return self.adapter.lookup("StateDictType")[_TYPES[kind]]

    def _config(self, kind: StateKind, **settings: bool) -> Any:
        return self.adapter.lookup(_CONFIGS[kind])(**settings)
