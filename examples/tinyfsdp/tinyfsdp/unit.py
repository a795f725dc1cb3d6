"""A unit: the parameters that are gathered, freed and reduced together.

A module's registered parameters are always its shards, so `parameters()` suits an optimizer at
any time. While a unit is whole, plain attributes of the same names hide them from `forward`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tinyfsdp import layout
from tinyfsdp.streams import Streams


@dataclass
class Shared:
    """What all units of one model have in common."""

    group: dist.ProcessGroup
    device: torch.device
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    streams: Streams
    holds: int = 0
    """The calls of any unit that are in their forward or backward."""
    taken: set[int] = field(default_factory=set)
    """The ids of the shards that units have made."""


@dataclass
class Slot:
    """One of the model's parameters."""

    shard: nn.Parameter
    shape: torch.Size
    padded: Tensor
    """The whole, in the dtype of compute. It has memory only while the unit is gathered."""
    places: list[tuple[nn.Module, str]]
    """The attributes that it goes by; a tied parameter has several."""


class Unit:
    def __init__(self, module: nn.Module, shared: Shared) -> None:
        """Take those of the module's parameters that no unit inside it has taken."""
        self.shared = shared
        self.summoned: Sequence[Tensor] = ()
        """What the modules go back to after a forward inside a summon."""
        self._holds = 0
        places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
        for owner in module.modules():
            for name, whole in owner.named_parameters(recurse=False, remove_duplicate=False):
                if id(whole) not in shared.taken:
                    places.setdefault(whole, []).append((owner, name))
        self.slots = [self._take(whole, where) for whole, where in places.items()]
        self.shards = [slot.shard for slot in self.slots]

    def _take(self, whole: nn.Parameter, places: list[tuple[nn.Module, str]]) -> Slot:
        if vars(whole).get("is_sharded"):
            raise ValueError(f"the parameter {places[0][1]!r} is tied across units")
        vars(whole)["is_sharded"] = True
        shared = self.shared
        mine = self.cut(whole).to(shared.device, copy=True)
        shard = nn.Parameter(mine, whole.requires_grad)
        if whole.grad_dtype != whole.dtype:
            shard.grad_dtype = whole.grad_dtype
        shared.taken.add(id(shard))
        for owner, name in places:
            owner.register_parameter(name, shard)
        return Slot(shard, whole.shape, self._room_for(mine), places)

    def _room_for(self, shard: Tensor) -> Tensor:
        shared = self.shared
        padded = shard.new_empty(len(shard) * shared.group.size(), dtype=shared.param_dtype)
        padded.untyped_storage().resize_(0)
        return padded

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise RuntimeError("a sharded model cannot be copied")

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's shard of `whole`."""
        return layout.rows(whole, self.shared.group.size())[self.shared.group.rank()]

    def join(self, shards: Sequence[Tensor]) -> list[Tensor]:
        """Collective: new whole tensors from one shard for each slot, in their own dtype."""
        padded = [shard.new_empty(len(shard) * self.shared.group.size()) for shard in shards]
        if padded:
            layout.gather(shards, padded, self.shared.group)
        return [layout.unpad(p, slot.shape) for p, slot in zip(padded, self.slots, strict=True)]

    def show(self, wholes: Sequence[Tensor]) -> None:
        for slot, whole in zip(self.slots, wholes, strict=True):
            for owner, name in slot.places:
                vars(owner)[name] = whole

    def hide(self) -> None:
        for slot in self.slots:
            for owner, name in slot.places:
                del vars(owner)[name]
        if self.summoned:
            self.show(self.summoned)

    def wholes(self) -> list[Tensor]:
        # Through `data`, autograd does not take a later gather for a change of what it saved.
        return [layout.unpad(slot.padded.data, slot.shape) for slot in self.slots]

    def hold(self) -> None:
        """Collective: have the parameters whole until `release`."""
        shared, streams = self.shared, self.shared.streams
        if shared.holds == 0:
            # Shards change only between passes. Within one, a gather need not wait for compute.
            streams.gather.wait_stream(streams.compute)
        for slot in self.slots:
            if slot.padded.dtype != (shared.param_dtype or slot.shard.dtype):  # As after `float()`.
                slot.padded = self._room_for(slot.shard)
        if self._holds == 0 and self.slots:
            self._gather()
        shared.holds += 1
        self._holds += 1
        # Activation checkpointing reads these when it recomputes a part of the unit.
        pairs = zip(self.wholes(), self.shards, strict=True)
        self.show([whole.requires_grad_(shard.requires_grad) for whole, shard in pairs])

    def _gather(self) -> None:
        streams, padded = self.shared.streams, [slot.padded for slot in self.slots]
        with streams.on(streams.gather):
            for each in padded:
                each.untyped_storage().resize_(each.nbytes)
            layout.gather(self.shards, padded, self.shared.group)
        streams.compute.wait_stream(streams.gather)

    def release(self) -> None:
        self.shared.holds -= 1
        self._holds -= 1
        if self._holds == 0:
            self.hide()
            for slot in self.slots:
                # Autograd keeps views of this storage, and finds it filled again in backward.
                Streams.lend(slot.padded, self.shared.streams.compute)
                slot.padded.untyped_storage().resize_(0)

    def reduce(self, shards: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        """Collective: add the mean of the ranks' whole `grads` to the gradients of `shards`."""
        shared, streams, ranks = self.shared, self.shared.streams, self.shared.group.size()
        dtype = shared.reduce_dtype or self.slots[0].padded.dtype
        columns = [
            shard.new_zeros(ranks, len(shard)) if grad is None else layout.rows(grad, ranks)
            for shard, grad in zip(shards, grads, strict=True)
        ]
        # One more column each tells a parameter that only other ranks used from one that none did.
        flags = [shards[0].new_full((ranks, 1), grad is not None) for grad in grads]
        table = torch.cat([each.to(dtype) for each in columns + flags], dim=1)
        streams.reduce.wait_stream(streams.compute)
        Streams.lend(table, streams.reduce)
        with streams.on(streams.reduce):
            mean = layout.average(table, shards[0].grad_dtype or dtype, shared.group)
            *pieces, used = mean.split([*map(len, shards), len(shards)])
            for shard, grad, piece, flag in zip(shards, grads, pieces, used, strict=True):
                # Reading a flag waits for the device, so it comes last.
                if grad is not None or flag:
                    shard.grad = piece if shard.grad is None else shard.grad.add_(piece)
