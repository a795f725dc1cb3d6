"""Initialisation, state dicts and checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.checkpoint.state_dict_loader import load

from fsdp_conformance.adapters._checkpoints import ShardedCheckpoints, full, holders
from fsdp_conformance.adapters.torch_fsdp2.tree import Tree, local
from fsdp_conformance.adapters.torch_fsdp2.tunings import Tuning
from fsdp_conformance.harness import Capability, Recipe, Situation, Wording

CAPABILITIES = (
    Capability.STATE_DICT,
    Capability.RANK0_STATE_DICT,
    Capability.LOAD_STATE_DICT,
    Capability.PARTIAL_STATE,
    Capability.BROADCAST_LOAD,
    Capability.OPTIMIZER_STATE,
    Capability.SHARDED_CHECKPOINT,
    Capability.ASYNC_SAVE,
    Capability.LIVE_SHARDS,
    Capability.RESHARD_WORLD,
    Capability.RESHARD_UNITS,
    Capability.META_INIT,
    Capability.DEFERRED_INIT,
    Capability.INITIAL_STATE,
)
WORDING = {Situation.STATE_MISMATCH: Wording(RuntimeError, r"Error\(s\) in loading state_dict")}
SHIMS = (
    "state dicts and checkpoints go through torch.distributed.checkpoint and its helpers",
    "a meta model gets to_empty and then reset_parameters after sharding, as the library leaves "
    "that to its user",
    "a pipeline's optimizer state is flattened, or its stages' groups would overwrite each other",
)


def materialise(model: nn.Module, recipe: Recipe) -> None:
    """After sharding: give a model on the meta device its memory and its values."""
    if recipe.initial_state is not None:
        options = full(broadcast_from_rank0=True, cpu_offload=recipe.options.cpu_offload)
        helpers.set_model_state_dict(model, dict(recipe.initial_state), options=options)
    tensors = [*model.parameters(), *model.buffers()]
    if not (recipe.options.meta_init and any(tensor.is_meta for tensor in tensors)):
        return
    model.to_empty(device="cpu" if recipe.options.cpu_offload else recipe.device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(recipe.device))  # Only parameters are offloaded.
        if recipe.initialise:
            recipe.initialise(module)
        elif callable(reset := getattr(module, "reset_parameters", None)):
            reset()


class State(Tree, ShardedCheckpoints):
    def state_dict(self) -> dict[str, Any]:
        return helpers.get_model_state_dict(self.module, options=full())

    def rank0_state_dict(self) -> dict[str, Any]:
        return helpers.get_model_state_dict(self.module, options=full(cpu_offload=True))

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        helpers.set_model_state_dict(self.module, dict(state), options=full())

    def load_partial_state(self, state: Mapping[str, Tensor]) -> None:
        helpers.set_model_state_dict(self.module, dict(state), options=full(strict=False))

    def load_from_rank0(self, state: Mapping[str, Tensor]) -> None:
        options = full(broadcast_from_rank0=True)
        helpers.set_model_state_dict(self.module, dict(state), options=options)

    def live_shards(self) -> dict[str, Tensor]:
        return {
            self.original_name(name): local(value)
            for name, value in self.module.state_dict().items()
        }

    def optimizer_state(self) -> dict[str, Any]:
        return helpers.get_optimizer_state_dict(self.module, self.optimizer, options=full())

    def load_optimizer_state(self, state: Mapping[str, Any]) -> None:
        broadcast = self.recipe.options.tuning == Tuning.STATE
        given = {} if broadcast and self.recipe.group.rank() else dict(state)
        options = full(broadcast_from_rank0=broadcast)
        helpers.set_optimizer_state_dict(self.module, self.optimizer, given, options=options)

    def load_shards(self, directory: Path, optimizer: bool) -> None:
        if self.recipe.options.tuning != Tuning.IN_PLACE:
            return super().load_shards(directory, optimizer)
        shards = self._shards(optimizer)
        load(shards, checkpoint_id=directory, process_group=holders(self.recipe))
        if optimizer:
            helpers.set_optimizer_state_dict(self.module, self.optimizer, shards["optimizer"])

    def _shard_options(self) -> StateDictOptions | None:
        if self.recipe.pipeline:
            return StateDictOptions(flatten_optimizer_state_dict=True)
        if self.recipe.options.tuning != Tuning.STATE:
            return None
        return StateDictOptions(flatten_optimizer_state_dict=True, cpu_offload=True)
