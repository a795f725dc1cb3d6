"""The wrapped model with its optimizer, and the ways to look into it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from megatron_fsdp import fully_shard_optimizer
from torch import Tensor
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor

from fsdp_conformance.adapters._checkpoints import holders
from fsdp_conformance.adapters._dtensors import local
from fsdp_conformance.adapters.torch_parallel import SplitContext, from_each_rank, join_parts
from fsdp_conformance.harness import Refused

SHIMS = ("no_sync also turns off model_auto_sync, which would overrule it",)


def _is_cut(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and any(each.is_shard() for each in tensor.placements)


class MegatronSharded(SplitContext):
    module: Any

    def original_name(self, name: str) -> str:
        return name.removeprefix("module.")

    def rebuild_optimizer(self) -> None:
        super().rebuild_optimizer()
        fully_shard_optimizer(self.optimizer)

    def full_state(self) -> dict[str, Tensor]:
        state = self.module.state_dict()
        return self._whole({self.original_name(name): value for name, value in state.items()})

    def full_grads(self) -> dict[str, Tensor]:
        # A rank that holds nothing of a parameter has no gradient for it, although others do.
        weights = self.optimized
        held = self._from_shard_group({n for n, each in weights.items() if each.grad is not None})
        return self._whole(
            {
                name: torch.zeros_like(weight) if weight.grad is None else weight.grad
                for name, weight in weights.items()
                if any(name in names for names in held)
            }
        )

    def _whole(self, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Collective: joined CPU copies. `full_tensor` would take the shards for even ones."""
        mine = {name: local(each.detach()).to("cpu", copy=True) for name, each in named.items()}
        experts = tuple(f"{path}." for path in self.recipe.experts)
        for of_experts in (False, True) if experts else (False,):
            cut = [
                n for n, v in named.items() if _is_cut(v) and n.startswith(experts) == of_experts
            ]
            ranks = self._from_shard_group({name: mine[name] for name in cut}, of_experts)
            mine |= {name: torch.cat([each[name] for each in ranks]) for name in cut}
        if self.recipe.model_axes():
            return join_parts(mine, self.recipe)
        return {name: value.reshape(named[name].shape) for name, value in mine.items()}

    def _from_shard_group(self, value: Any, of_experts: bool = False) -> list[Any]:
        return from_each_rank(value, self.module.dist_index.get_fsdp_group(of_experts))

    def local_parameters(self, unit: str = "") -> list[Tensor]:
        buffer, kinds = self.module.param_and_grad_buffer, tuple(self.module.fsdp_unit_modules)
        # The library numbers the instances in this order, and leaves the nested ones empty.
        paths = [path for path, m in self.module.module.named_modules() if isinstance(m, kinds)]
        units: dict[str, list[Tensor]] = {"": []}
        for name, weight in buffer.optimizer_named_parameters:
            group = buffer.parameter_groups[buffer.param_to_param_group[weight.orig_param]]
            path = "" if group.fsdp_unit_id is None else paths[group.fsdp_unit_id]
            if isinstance(listed := self.recipe.units, tuple):  # It joins those that are nested.
                inside = (
                    each for each in listed if self.original_name(name).startswith(f"{each}.")
                )
                path = max(inside, key=len, default="")
            units.setdefault(path, []).append(local(weight.detach()))
        return units[unit]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self.module.set_model_auto_sync(False)
        try:
            with self.module.no_sync():
                yield
        finally:
            self.module.set_model_auto_sync(True)

    def no_replica_sync(self) -> AbstractContextManager[object]:
        return self.no_sync()

    def _shards(self, optimizer: bool) -> dict[str, Any]:
        if self.recipe.experts:
            raise Refused("the library's state dict does not say which experts a rank has")
        shards = {"model": self.module.state_dict()}
        return shards | {"optimizer": self.optimizer.state_dict()} if optimizer else shards

    def save_shards(self, directory: Path, optimizer: bool) -> None:
        save(self._shards(optimizer), checkpoint_id=directory, process_group=holders(self.recipe))

    def load_shards(self, directory: Path, optimizer: bool) -> None:
        shards = self._shards(optimizer)
        load(shards, checkpoint_id=directory, process_group=holders(self.recipe))
        self.module.load_state_dict(shards["model"])
        if optimizer:
            self.optimizer.load_state_dict(shards["optimizer"])

    def close(self) -> None:
        # These hooks tie the wrapper to its parameters in a cycle that the collector cannot see.
        for hook in self.module.grad_acc_hooks.values():
            hook.remove()
