"""The wrapped model."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from fsdp_conformance.adapters._dtensors import whole
from fsdp_conformance.harness import Recipe, ShardedModule, SummonRequest

if TYPE_CHECKING:
    from fsdp_conformance.adapters.torch_like import TorchLikeAdapter

_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Tree(ShardedModule):
    """A tree of FullyShardedDataParallel wrappers, and the ways to look into it."""

    module: Any

    def __init__(self, adapter: TorchLikeAdapter, root: nn.Module, recipe: Recipe) -> None:
        super().__init__(root, recipe)
        self.adapter = adapter
        self.fsdp = adapter.api.FullyShardedDataParallel
        # Under a wrap policy, a subclass of torch's wrapper makes inner units of torch's own class.
        self._wrappers = (self.fsdp, FullyShardedDataParallel)

    def original_name(self, name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in _WRAPPED)

    @property
    def units(self) -> dict[str, Any]:
        """The wrappers, under their modules' original paths."""
        return {
            self.original_name(path): module
            for path, module in self.module.named_modules()
            if isinstance(module, self._wrappers)
        }

    def full_state(self) -> dict[str, Tensor]:
        return whole(self.state_dict())

    def close(self) -> None:
        # A flat parameter refers to its modules, and their views of it refer back through
        # autograd's C++ objects. The garbage collector cannot see that cycle.
        for unit in self.units.values():
            if (flat := unit._flat_param) is not None:
                # So does the hook that awaits the backward of a forward that had none.
                for hook in getattr(flat, "_post_backward_hook_state", ())[-1:]:
                    hook.remove()
                vars(flat).clear()

    def summon(self, request: SummonRequest) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.fsdp.summon_full_params(
            self.units[request.unit] if request.unit else self.module,
            recurse=request.recurse,
            writeback=request.writeback,
            rank0_only=request.rank0_only,
            offload_to_cpu=request.offload_to_cpu,
            **({"with_grads": True} if request.with_grads else {}),
        )
        return context

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> list[tuple[str, Tensor]]:
        return list(self.module.named_parameters(prefix=prefix, recurse=recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> list[tuple[str, Tensor]]:
        return list(self.module.named_buffers(prefix=prefix, recurse=recurse))

    def local_parameters(self, unit: str = "") -> list[Tensor]:
        wrapper = self.units[unit]
        others = {id(weight) for weight in wrapper._ignored_params}
        for nested in wrapper.module.modules():
            if isinstance(nested, self._wrappers):
                others.update(id(weight) for weight in nested.parameters())
        return [weight for weight in wrapper.parameters() if id(weight) not in others]
