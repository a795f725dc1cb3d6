"""The sharded model."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from fsdp_conformance.adapters._dtensors import local, whole
from fsdp_conformance.adapters.torch_parallel import Pipelined

__all__ = ["Tree", "local", "whole"]

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


class Tree(Pipelined):
    """A model with FSDP modules in it, and the ways to look into it."""

    module: Any

    def original_name(self, name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in _WRAPPED)

    @property
    def units(self) -> dict[str, Any]:
        modules = self.module.named_modules()
        return {self.original_name(at): m for at, m in modules if isinstance(m, FSDPModule)}

    def full_state(self) -> dict[str, Tensor]:
        state = whole(self.module.state_dict())
        return self.of_all_stages({self.original_name(at): each for at, each in state.items()})

    def local_parameters(self, unit: str = "") -> list[Tensor]:
        state = self.units[unit]._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        return [local(p.sharded_param.detach()) for g in groups if g for p in g.fsdp_params]
