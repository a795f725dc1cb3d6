"""What both of torch's libraries do through `torch.distributed.checkpoint`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from fsdp_conformance.harness import ShardedModule


def full(**settings: Any) -> StateDictOptions:
    return StateDictOptions(full_state_dict=True, **settings)


class ShardedCheckpoints(ShardedModule):
    def _shard_options(self) -> StateDictOptions | None:
        return None

    def _shards(self, optimizer: bool) -> dict[str, Any]:
        options = self._shard_options()
        if not optimizer:
            return {"model": helpers.get_model_state_dict(self.module, options=options)}
        model, state = helpers.get_state_dict(self.module, self.optimizer, options=options)
        return {"model": model, "optimizer": state}

    def save_shards(self, directory: Path, optimizer: bool) -> None:
        save(self._shards(optimizer), checkpoint_id=directory, process_group=self.recipe.group)

    def load_shards(self, directory: Path, optimizer: bool) -> None:
        shards, options = self._shards(optimizer), self._shard_options()
        load(shards, checkpoint_id=directory, process_group=self.recipe.group)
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
