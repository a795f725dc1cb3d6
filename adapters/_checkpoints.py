"""What both of torch's libraries do through `torch.distributed.checkpoint`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save, save

from fsdp_conformance.harness import Recipe, ShardedModule


def full(**settings: Any) -> StateDictOptions:
    return StateDictOptions(full_state_dict=True, **settings)


def holders(recipe: Recipe) -> dist.ProcessGroup | None:
    """The ranks that have a part of the model. None stands for all."""
    return None if recipe.model_axes() else recipe.group


class ShardedCheckpoints(ShardedModule):
    _host_group: dist.ProcessGroup | None = None

    def _shard_options(self) -> StateDictOptions | None:
        return None

    def _shards(self, optimizer: bool) -> dict[str, Any]:
        options = self._shard_options()
        if not optimizer:
            return {"model": helpers.get_model_state_dict(self.module, options=options)}
        model, state = helpers.get_state_dict(self.module, self.optimizer, options=options)
        return {"model": model, "optimizer": state}

    def save_shards(self, directory: Path, optimizer: bool) -> None:
        save(self._shards(optimizer), checkpoint_id=directory, process_group=holders(self.recipe))

    def start_saving(self, directory: Path, optimizer: bool) -> Callable[[], object]:
        # The writer's thread needs a CPU backend, in a group that training does not use.
        ranks = dist.get_process_group_ranks(holders(self.recipe))
        self._host_group = self._host_group or dist.new_group(ranks, backend="gloo")
        shards, group = self._shards(optimizer), self._host_group
        written: Any = async_save(shards, checkpoint_id=directory, process_group=group)
        wait: Callable[[], object] = written.result
        return wait

    def load_shards(self, directory: Path, optimizer: bool) -> None:
        shards, options = self._shards(optimizer), self._shard_options()
        load(shards, checkpoint_id=directory, process_group=holders(self.recipe))
        if optimizer:
            helpers.set_state_dict(
                self.module,
                self.optimizer,
                model_state_dict=shards["model"],
                optim_state_dict=shards["optimizer"],
                options=options,
            )
        else:
            helpers.set_model_state_dict(self.module, shards["model"], options=options)

    def trainable_state_dict(self) -> dict[str, Any]:
        return helpers.get_model_state_dict(self.module, options=full(ignore_frozen_params=True))
