"""The `fsdp_world` fixture: one rank's view of the run, and its way to the library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from fsdp_conformance.harness.adapter.base import Sharded
from fsdp_conformance.harness.adapter.capabilities import (
    Capability,
)
from fsdp_conformance.harness.adapter.loading import load_adapter
from fsdp_conformance.harness.adapter.recipe import (
    OptimizerFactory,
    Options,
    Policy,
    Recipe,
    SummonRequest,
    Wrapping,
)
from fsdp_conformance.harness.devices.registry import seed_all
from fsdp_conformance.harness.probes.model import ModelProbe
from fsdp_conformance.harness.signals import HarnessError
from fsdp_conformance.harness.testing.optimizers import sgd
from fsdp_conformance.harness.testing.refusals import Refusals
from fsdp_conformance.harness.testing.trial import Trial

T = TypeVar("T")


@dataclass
class World(Refusals):
    """What a test sees of the ranks. Each case gets a new one.

    It adds the calls into the library to what `RankContext`, `Gates` and `Refusals` offer.
    """

    _open: list[Sharded] = field(default_factory=list, repr=False)

    def control(self) -> World:
        """The same ranks with DistributedDataParallel in the library's place."""
        return replace(self, adapter=load_adapter("ddp"))

    def seeded(self, factory: Callable[[], T], offset: int = 0) -> Callable[[], T]:
        """`factory`, made to build the same thing on every call and on every rank."""

        def build() -> T:
            seed_all(self.hardware, self.seed + offset)
            return factory()

        return build

    def recipe(
        self,
        model: Callable[[], nn.Module],
        units: Sequence[str] | Policy = (),
        *,
        optimizer: OptimizerFactory = sgd,
        group: dist.ProcessGroup | None = None,
        ignored: Sequence[str] = (),
        **more: Any,
    ) -> Recipe:
        """A recipe for this rank, with `model` seeded. `more` are fields of it or of `Options`."""
        options = {each.name: more.pop(each.name) for each in fields(Options) if each.name in more}
        return Recipe(
            model=self.seeded(model),
            units=units if isinstance(units, Policy) else tuple(units),
            optimizer=optimizer,
            device=self.device,
            group=group or self.group,
            options=Options(**options),
            ignored=tuple(ignored),
            **more,
        )

    def shard(self, recipe: Recipe) -> Sharded:
        """`Adapter.shard`, if the adapter declares all that the recipe asks for."""
        self.require(*recipe.needs())
        calls = 0

        def build() -> nn.Module:
            nonlocal calls
            calls += 1
            return recipe.model()

        try:
            self._open.append(self.adapter.shard(replace(recipe, model=build)))
        finally:
            if calls > 1:
                raise self._misbuilt(f"calls recipe.model() {calls} times")
        return self._open[-1]

    def _misbuilt(self, mistake: str) -> HarnessError:
        return HarnessError(
            f"the adapter {type(self.adapter).__name__} {mistake}. `shard` must call it once and "
            "shard that very model, which is the one that the suite watches"
        )

    def wrap(
        self,
        module: nn.Module,
        *,
        group: dist.ProcessGroup | None = None,
        ignored: Sequence[nn.Module] = (),
        device_id: int | torch.device | None = None,
        **options: Any,
    ) -> nn.Module:
        """`Adapter.wrap`, if the adapter declares all that the arguments ask for."""
        wrapping = Wrapping(
            device=self.device,
            group=group or self.group,
            options=Options(**options),
            ignored=tuple(ignored),
            device_id=device_id,
        )
        self.require(*wrapping.needs())
        return self.adapter.wrap(module, wrapping)

    def manage(self, root: nn.Module, recipe: Recipe) -> Sharded:
        """`Adapter.manage`: take charge of a model that was wrapped by hand."""
        self.require(Capability.WRAP)
        self._open.append(self.adapter.manage(root, recipe))
        return self._open[-1]

    def summon(self, sharded: Sharded, **arguments: Any) -> AbstractContextManager[object]:
        """`Sharded.summon`, if the adapter declares all that this `SummonRequest` asks for."""
        request = SummonRequest(**arguments)
        self.require(*request.needs())
        return sharded.summon(request)

    def trial(
        self,
        recipe: Recipe,
        *,
        prepare: Callable[[Any], object] | None = None,
        by_hand: Callable[[Any], nn.Module] | None = None,
        reference: Callable[[], nn.Module] | None = None,
        local: Sequence[str] = (),
        watch: bool = False,
        exact: bool = False,
    ) -> Trial:
        """Shard a recipe and set the reference beside it.

        `prepare` sees the library's plain model first, to attach probes. `by_hand` wraps it
        and returns the root, in place of `Adapter.shard`. `reference` builds the expected model
        where that is not `recipe.model`. `local` lists paths whose gradients stay per rank, besides
        the ignored ones. With `watch`, `Trial.probe` records what forward computes with. With
        `exact` there is no tolerance, for values that need no rounding.
        """
        probes = []

        def build() -> nn.Module:
            model = recipe.model()
            probes.append(ModelProbe(model))
            if watch:
                probes[-1].watch()
            if prepare:
                prepare(model)
            return model

        if by_hand:
            self.require(Capability.WRAP, *recipe.needs())
            sharded = self.manage(by_hand(build()), recipe)
        else:
            sharded = self.shard(replace(recipe, model=build))
        if not probes:
            raise self._misbuilt("never calls recipe.model()")
        expected = replace(recipe, model=self.seeded(reference)) if reference else recipe
        return Trial(self, expected, sharded, probes[-1], local, exact)

    def close(self) -> None:
        while self._open:
            self._open.pop().close()
