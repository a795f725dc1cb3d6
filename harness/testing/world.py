"""The `fsdp_world` fixture: one rank's view of the run, and its way to the library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdp_conformance.harness.adapter.base import Sharded
from fsdp_conformance.harness.adapter.capabilities import (
    Capability,
)
from fsdp_conformance.harness.adapter.loading import load_adapter
from fsdp_conformance.harness.adapter.loop import Loop
from fsdp_conformance.harness.adapter.recipe import (
    OptimizerFactory,
    Options,
    Policy,
    Precision,
    Recipe,
    SummonRequest,
    Wrapping,
)
from fsdp_conformance.harness.devices.registry import seed_all
from fsdp_conformance.harness.probes.forward import is_probed
from fsdp_conformance.harness.probes.model import ModelProbe
from fsdp_conformance.harness.signals import ErrorKind, HarnessError, NotRun, of_kind
from fsdp_conformance.harness.spec.circumstances import Circumstance
from fsdp_conformance.harness.testing.optimizers import sgd
from fsdp_conformance.harness.testing.refusals import Refusals
from fsdp_conformance.harness.testing.trial import Trial

T = TypeVar("T")


def _rounded(factory: Callable[[], nn.Module], dtype: torch.dtype) -> nn.Module:
    model = factory()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.detach().copy_(weight.detach().to(dtype))
    return model


def _with_rounded_buffers(factory: Callable[[], nn.Module], dtype: torch.dtype) -> nn.Module:
    model = factory()
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.copy_(buffer.to(dtype))
    return model


@dataclass
class World(Refusals):
    """What a test sees of the ranks. Each case gets a new one.

    It adds the calls into the library to what `RankContext`, `Gates` and `Refusals` offer.
    """

    _open: list[Sharded] = field(default_factory=list, repr=False)
    rounds_weights: bool = False
    """Under mixed precision, `recipe` rounds the trainable weights to the parameter dtype. So a
    library that takes its masters from cast weights fails only the clause about that. It is on in
    the specification's clauses."""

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
        options = Options(**{f.name: more.pop(f.name) for f in fields(Options) if f.name in more})
        dtype = options.precision.param if options.precision else None
        # Weights that the library initialises or broadcasts must show a cast on their way.
        if dtype and self.rounds_weights and not (options.meta_init or options.sync_module_states):
            model = partial(_rounded, model, dtype)
        if (bundle := self._bundle(options.precision)) and bundle.buffer:
            model = partial(_with_rounded_buffers, model, bundle.buffer)
        return Recipe(
            model=self.seeded(model),
            units=units if isinstance(units, Policy) else tuple(units),
            optimizer=optimizer,
            device=self.device,
            group=group or self.group,
            options=options,
            ignored=tuple(ignored),
            **more,
        )

    def _bundle(self, precision: Precision | None) -> Precision | None:
        """The adapter's bundle that casts more than was asked, if one takes its place."""
        if precision is None or precision.buffer:
            return None
        return next(filter(precision.is_met_by, self.adapter.precision_bundles), None)

    def bundled(self, recipe: Recipe) -> Recipe:
        """The recipe as the library gets it; see `Adapter.precision_bundles`."""
        bundle = self._bundle(recipe.options.precision)
        return (
            replace(recipe, options=replace(recipe.options, precision=bundle)) if bundle else recipe
        )

    def shard(self, recipe: Recipe) -> Sharded:
        """`Adapter.shard`, if the adapter declares all that the recipe asks for."""
        self.require(*recipe.needs())
        return self._hand_over(recipe, lambda given: self._keep(self.adapter.shard(given)))

    def fit(self, recipe: Recipe, loop: Loop) -> dict[str, Tensor]:
        """`Adapter.fit`, if the adapter declares all that the two ask for."""
        self.require(*loop.needs(recipe))
        self.observations.note(
            {Circumstance.ACCUMULATION: loop.accumulate > 1, Circumstance.LOADING: loop.resume_from}
        )
        return self._hand_over(recipe, lambda given: self.adapter.fit(given, loop))

    def _hand_over(self, recipe: Recipe, call: Callable[[Recipe], T]) -> T:
        calls = 0

        def build() -> nn.Module:
            nonlocal calls
            calls += 1
            model = recipe.model()
            self._require_traceable(model, recipe.options, *recipe.unit_options.values())
            self.observations.note_model(model, recipe)
            return model

        try:
            return call(replace(self.bundled(recipe), model=build))
        finally:
            if calls > 1:
                raise self._misbuilt(f"calls recipe.model() {calls} times")

    def _require_traceable(self, model: nn.Module, *options: Options) -> None:
        compiled = self.supports(Capability.ONLY_COMPILED) or any(each.compile for each in options)
        if compiled and is_probed(model):
            reason = "the case looks into forward, which would change what is compiled"
            raise of_kind(ErrorKind.COMPILED, NotRun(reason))

    def _keep(self, sharded: Sharded) -> Sharded:
        self._open.append(sharded)
        self.observations.watch_loads(sharded)
        return sharded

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
        self._require_traceable(module, wrapping.options)
        return self.adapter.wrap(module, wrapping)

    def manage(self, root: nn.Module, recipe: Recipe) -> Sharded:
        """`Adapter.manage`: take charge of a model that was wrapped by hand."""
        self.require(Capability.WRAP)
        return self._keep(self.adapter.manage(root, recipe))

    def summon(self, sharded: Sharded, **arguments: Any) -> AbstractContextManager[object]:
        """`Sharded.summon`, if the adapter declares all that this `SummonRequest` asks for."""
        request = SummonRequest(**arguments)
        self.require(*request.needs())
        self.observations.note({Circumstance.LOADING: request.writeback})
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
            self.observations.note_model(model := build(), recipe)
            sharded = self.manage(by_hand(model), recipe)
        else:
            sharded = self.shard(replace(recipe, model=build))
        if not probes:
            raise self._misbuilt("never calls recipe.model()")
        expected = replace(recipe, model=self.seeded(reference)) if reference else recipe
        expected = expected if by_hand else self.bundled(expected)
        return Trial(self, expected, sharded, probes[-1], local, exact)

    def close(self) -> None:
        while self._open:
            self.observations.stop_watching(self._open[-1])
            self._open.pop().close()
