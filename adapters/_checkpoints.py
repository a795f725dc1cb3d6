"""Sharded checkpoints through `torch.distributed.checkpoint`, for both of torch's libraries."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from fsdp_conformance.harness import ShardedModule


class ShardedCheckpoints(ShardedModule):
    def _shards(self, optimizer: bool) -> dict[str, Any]:
        if not optimizer:
            return {"model": helpers.get_model_state_dict(self.module)}
        model, state = helpers.get_state_dict(self.module, self.optimizer)
        return {"model": model, "optimizer": state}

    def save_shards(self, directory: Path, optimizer: bool) -> None:
        save(self._shards(optimizer), checkpoint_id=directory, process_group=self.recipe.group)

    def load_shards(self, directory: Path, optimizer: bool) -> None:
        shards = self._shards(optimizer)
        load(shards, checkpoint_id=directory, process_group=self.recipe.group)
        if optimizer:
            helpers.set_state_dict(
                self.module,
                self.optimizer,
                model_state_dict=shards["model"],
                optim_state_dict=shards["optimizer"],
            )
        else:
            helpers.set_model_state_dict(self.module, shards["model"])
