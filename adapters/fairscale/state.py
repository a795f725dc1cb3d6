"""State dicts and checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_conformance.adapters.fairscale.tree import Tree
from fsdp_conformance.harness import Refused


class State(Tree):
    def full_state(self) -> dict[str, Tensor]:
        if not self.recipe.rank0_state:
            return _copies(self.state_dict())
        # Each unit empties the state dict on most ranks, so ask the modules one by one.
        state: dict[str, Tensor] = {}
        with self.module.summon_full_params(volatile=True):
            for path, module in self.module.named_modules(remove_duplicate=False):
                module._save_to_state_dict(state, f"{path}." if path else "", False)
            state = {self.original_name(name): each for name, each in _copies(state).items()}
        if self.module.mixed_precision:
            state |= {
                name: each.float() for name, each in state.items() if each.is_floating_point()
            }
        return state

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self.module.state_dict()
        return state

    def rank0_state_dict(self) -> dict[str, Any]:
        return self.state_dict()  # `Recipe.rank0_state` has configured the units.

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.module.load_state_dict(state)

    def optimizer_state(self) -> dict[str, Any]:
        if "" not in self.units:
            raise Refused("fairscale gathers an optimizer's state through a root unit only")
        if len(self.optimizer.param_groups) > 1:
            raise Refused("fairscale gathers the state of an optimizer with one group only")
        if any(not unit.flatten_parameters for unit in self.units.values()):
            raise Refused("fairscale gathers an optimizer's state for flattened units only")
        message = [self.module.gather_full_optim_state_dict(self.optimizer)]
        dist.broadcast_object_list(message, group=self.recipe.group, group_src=0)
        # fairscale numbers the original parameters unit by unit.
        names = [name for path in self.units for _, each in self.contents(path) for name in each]
        return _rekeyed(message[0], dict(enumerate(names)))

    def load_optimizer_state(self, state: Mapping[str, Any]) -> None:
        # Back to the very dict that fairscale gave, whatever this model's units are.
        numbers = {name: number for number, name in enumerate(state["param_id_map"])}
        whole = _rekeyed(copy.deepcopy(state), numbers)
        self.optimizer.load_state_dict(self.module.get_shard_from_optim_state_dict(whole))

    def save_shards(self, directory: Path, optimizer: bool) -> None:
        shards: dict[str, Any] = {
            "model": {path: self.units[path].local_state_dict() for path in self._outermost()}
        }
        if optimizer:
            shards["optimizer"] = self.optimizer.state_dict()
        directory.mkdir(parents=True, exist_ok=True)
        torch.save(shards, self._own_file(directory))

    def load_shards(self, directory: Path, optimizer: bool) -> None:
        shards = torch.load(self._own_file(directory), map_location="cpu", weights_only=True)
        for path in self._outermost():
            self.units[path].load_local_state_dict(shards["model"][path])
        if optimizer:
            self.optimizer.load_state_dict(shards["optimizer"])

    def _outermost(self) -> list[str]:
        """The root, or the units that lie side by side under a root that is none."""
        if "" in self.units:
            return [""]
        inside = tuple(f"{path}." for path in self.units)
        return [path for path in self.units if not path.startswith(inside)]

    def _own_file(self, directory: Path) -> Path:
        return directory / f"shard{self.recipe.group.rank()}.pt"


def _copies(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.detach().to("cpu", copy=True) for name, value in state.items()}


def _rekeyed(state: Mapping[str, Any], keys: Mapping[Any, Any]) -> dict[str, Any]:
    """fairscale's whole optimizer state, with other keys for the parameters."""
    return {
        **state,
        "state": {keys[key]: entries for key, entries in state["state"].items()},
        "param_id_map": {keys[key]: unit for key, unit in state["param_id_map"].items()},
        "param_groups": [
            {**group, "params": [keys[key] for key in group["params"]]}
            for group in state["param_groups"]
        ],
    }
