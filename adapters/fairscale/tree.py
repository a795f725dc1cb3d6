"""The wrapped model."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from fairscale.internal.parallel import get_process_group_cached
from fairscale.internal.reduce_scatter_bucketer import ReduceScatterBucketer
from fairscale.nn.data_parallel import FullyShardedDataParallel
from torch import Tensor, nn

from fsdp_conformance.harness import Recipe, ShardedModule, SummonRequest

_WRAPPED = ("_fsdp_wrapped_module", "_fpw_module")


class Tree(ShardedModule):
    """A tree of fairscale's wrappers, and the ways to look into it."""

    module: Any

    def __init__(self, root: nn.Module, recipe: Recipe) -> None:
        super().__init__(root, recipe)
        self.units: dict[str, Any] = {
            self.original_name(path): module
            for path, module in root.named_modules()
            if isinstance(module, FullyShardedDataParallel)
        }
        """The wrappers, under their modules' original paths."""

    def original_name(self, name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in _WRAPPED)

    def contents(self, path: str) -> list[tuple[Tensor, dict[str, torch.Size]]]:
        """Each parameter that a unit shards, with the names and shapes of the originals in it."""
        unit, prefix = self.units[path], f"{path}." if path else ""
        return [
            (
                weight,
                {
                    prefix + self.original_name(name): shape
                    for name, shape in zip(*_originals(unit, index), strict=True)
                },
            )
            for index, weight in enumerate(unit.params)
        ]

    def local_parameters(self, unit: str = "") -> list[Tensor]:
        return list(self.units[unit].params)

    def summon(self, request: SummonRequest) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.units[request.unit].summon_full_params(
            recurse=request.recurse, volatile=not request.writeback
        )
        return context

    def close(self) -> None:
        # Autograd's C++ objects hold hooks that refer to the wrappers and their parameters, and
        # these refer back through the modules' views. The garbage collector cannot see that cycle.
        for unit in self.units.values():
            for weight in vars(unit).get("params", ()):
                vars(weight).clear()
            vars(unit).clear()
        # Both caches last as long as the process, and hold process groups.
        vars(get_process_group_cached).pop("_global_group_cache", None)
        ReduceScatterBucketer._get_shard_size.cache_clear()


def _originals(unit: Any, index: int) -> tuple[list[str], list[torch.Size]]:
    if not unit.flatten_parameters:
        return unit._param_name_groups[index], [unit.params[index]._orig_size]
    names, shapes, _ = unit.params[index].metadata()
    return names, shapes
