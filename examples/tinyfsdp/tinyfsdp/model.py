"""The library's public class."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tinyfsdp.calls import call
from tinyfsdp.streams import Streams
from tinyfsdp.unit import Shared, Unit


class ShardedModel:
    """Shards `module` in place. Call it and build its optimizer as ever, after this.

    Every method is collective.
    """

    def __init__(
        self,
        module: nn.Module,
        units: Sequence[str],
        group: dist.ProcessGroup,
        device: torch.device,
        param_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        """`units` are paths of submodules. The root is a unit too, and takes the rest."""
        if len({each.dtype for each in module.parameters()}) > 1:
            raise ValueError("all parameters must have one dtype")
        self.module = module
        self._shared = Shared(group, device, param_dtype, reduce_dtype, Streams(device))
        self.units: dict[str, Unit] = {}
        for path in sorted({*units, ""}, reverse=True):  # Inner ones come first.
            part = module.get_submodule(path)
            self.units[path] = unit = Unit(part, self._shared)
            part.forward = partial(call, unit, part.forward)
        module.to(device)  # Only the buffers are not there yet.

    @contextmanager
    def summon(self, path: str, recurse: bool, writeback: bool) -> Iterator[None]:
        """Let the modules of a unit, and of those inside it, show their whole master weights."""
        if self._shared.holds:
            raise RuntimeError("cannot summon during forward or backward")
        inside = f"{path}." if path else ""
        chosen = [p for p in self.units if p == path or (recurse and p.startswith(inside))]
        summoned = {self.units[p]: self.units[p].join(self.units[p].shards) for p in chosen}
        for unit, wholes in summoned.items():
            unit.summoned = wholes
            unit.show(wholes)
        try:
            yield
        finally:
            for unit, wholes in summoned.items():
                unit.summoned = ()
                unit.hide()
                for shard, whole in zip(unit.shards, wholes, strict=True):
                    if writeback:
                        shard.detach().copy_(unit.cut(whole))

    def state_dict(self) -> dict[str, Tensor]:
        """What the plain model's `state_dict` would give."""
        wholes: dict[Tensor, Tensor] = {}
        for unit in self.units.values():
            wholes.update(zip(unit.shards, unit.join(unit.shards), strict=True))
        state = self.module.state_dict(keep_vars=True)
        return state | {n: wholes[v] for n, v in state.items() if isinstance(v, nn.Parameter)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        slots = {slot.shard: (unit, slot) for unit in self.units.values() for slot in unit.slots}
        mine = dict(state)
        for name, shard in self.module.named_parameters(remove_duplicate=False):
            unit, slot = slots[shard]
            if name in state:
                if state[name].shape != slot.shape:
                    raise RuntimeError(f"Error(s) in loading state_dict: the shape of {name}")
                mine[name] = unit.cut(state[name])
        self.module.load_state_dict(mine)

    def gradients(self) -> dict[str, Tensor]:
        """The whole gradient of each parameter that has one."""
        wholes: dict[Tensor, Tensor] = {}
        for unit in self.units.values():
            grads = [torch.zeros_like(s) if s.grad is None else s.grad for s in unit.shards]
            wholes.update(zip(unit.shards, unit.join(grads), strict=True))
        return {name: wholes[p] for name, p in self.module.named_parameters() if p.grad is not None}

    def clip_grad_norm(self, max_norm: float, norm_type: float) -> Tensor:
        """Scale the gradients down to a norm of at most `max_norm`, and return the norm before."""
        grads = [each.grad for each in self.module.parameters() if each.grad is not None]
        norm = nn.utils.get_total_norm(grads, norm_type).to(self._shared.device)
        norm = norm.to(torch.promote_types(norm.dtype, torch.float32))  # Its power may overflow.
        if norm_type == math.inf:
            dist.all_reduce(norm, dist.ReduceOp.MAX, self._shared.group)
        else:
            dist.all_reduce(norm.pow_(norm_type), dist.ReduceOp.SUM, self._shared.group)
            norm.pow_(1 / norm_type)
        nn.utils.clip_grads_with_norm_(self.module.parameters(), max_norm, norm)
        return norm
