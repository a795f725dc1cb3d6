"""The `fsdp_world` fixture: one rank's view of the run, and its way to the library."""

from __future__ import annotations

import socket
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdp_conformance.harness import devices
from fsdp_conformance.harness.adapter.base import Adapter, Sharded
from fsdp_conformance.harness.adapter.capabilities import (
    NEED_AN_ACCELERATOR,
    Capability,
    Situation,
)
from fsdp_conformance.harness.adapter.loading import load_adapter
from fsdp_conformance.harness.adapter.recipe import (
    OptimizerFactory,
    Options,
    Policy,
    Recipe,
    Summon,
    Wrapping,
)
from fsdp_conformance.harness.judge.optimizers import sgd
from fsdp_conformance.harness.judge.trial import Trial
from fsdp_conformance.harness.probes.model import ModelProbe
from fsdp_conformance.harness.signals import UNDECLARED, NotRun, Signal, Unsupported
from fsdp_conformance.harness.target import SIM

T = TypeVar("T")


@contextmanager
def _recorded_warnings() -> Iterator[list[Warning]]:
    """A list that holds all of the block's warnings once it has ended."""
    messages: list[Warning] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [each.message for each in caught if isinstance(each.message, Warning)]


@dataclass
class World:
    """What a test sees of the ranks. Each case gets a new one."""

    rank: int
    size: int
    device: torch.device
    group: dist.ProcessGroup
    """All ranks, on the backend under test."""
    adapter: Adapter
    seed: int
    side_group: dist.ProcessGroup
    """All ranks, over gloo: the harness's own talk stays off the library's wire."""
    measurements: list[tuple[str, str, int]] = field(default_factory=list, repr=False)
    """Series, label and bytes of each figure that this rank wants in the report."""
    _open: list[Sharded] = field(default_factory=list, repr=False)

    # Gates

    def supports(self, *capabilities: Capability) -> bool:
        return all(each in self.adapter.capabilities for each in capabilities)

    def require(self, *capabilities: Capability) -> None:
        """End the case as `unsupported` or `not-run` unless it can use these capabilities."""
        if missing := sorted(each for each in capabilities if not self.supports(each)):
            raise Unsupported(UNDECLARED + ", ".join(missing))
        if idle := sorted(NEED_AN_ACCELERATOR.intersection(capabilities)):
            self.require_accelerator(", ".join(idle))

    def require_accelerator(self, purpose: str) -> None:
        if self.device.type == "cpu":
            raise NotRun(f"{purpose} needs an accelerator, and the device is cpu")

    def require_simulator(self, purpose: str) -> None:
        if self.device.type != SIM:
            raise NotRun(f"{purpose} needs the simulator, and the device is {self.device.type}")

    # The ranks

    def gather(self, value: T) -> list[T]:
        """Collective: every rank's `value`, which must pickle. Move tensors to the CPU first."""
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.side_group)
        return values

    def stack(self, tensor: Tensor) -> Tensor:
        """Collective: every rank's `tensor`, all of one shape, stacked on the CPU."""
        mine = tensor.detach().cpu().contiguous()
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(parts, mine, group=self.side_group)
        return torch.stack(parts)

    def subgroup(self, partition: Sequence[Sequence[int]]) -> dist.ProcessGroup:
        """Collective: create a group for each list of ranks, and return this rank's."""
        groups = [dist.new_group(list(ranks)) for ranks in partition]
        mine: dist.ProcessGroup = next(
            group for group, ranks in zip(groups, partition, strict=True) if self.rank in ranks
        )
        return mine

    def generator(self, index: int = 0) -> torch.Generator:
        """A CPU generator that differs by rank and by `index`."""
        return torch.Generator().manual_seed(hash((self.seed, self.rank, index)) % 2**63)

    def other_device(self) -> torch.device:
        """Collective: another rank's device. Any other may be leased to another pool."""
        here = socket.gethostname()
        places = self.gather((here, self.device))
        others = [device for host, device in places if host == here and device != self.device]
        if not all(self.gather(bool(others))):
            raise NotRun("the case needs ranks on two devices of each machine")
        for problem in filter(None, self.gather(devices.why_unusable(others[0]))):
            raise NotRun(
                "the case needs a rank to use another's device, which exclusive-process mode "
                f"forbids: {problem}"
            )
        return others[0]

    def keep_busy(self) -> None:
        """Queue some tens of milliseconds of work on the device's current stream."""
        devices.keep_busy(self.device)

    def allocated_bytes(self) -> int | None:
        """The bytes in live tensors on the device; None on the CPU, which keeps no count."""
        if self.device.type == "cpu":
            return None
        devices.synchronize(self.device)
        return devices.allocated(self.device)[0]

    @property
    def rounds_allocations(self) -> bool:
        """Whether the device may count more bytes for a tensor than it has, as CUDA does."""
        return devices.rounds_allocations(self.device)

    def record(self, series: str, figures: Iterable[tuple[str, int]]) -> None:
        """Put labelled counts of bytes into the report."""
        self.measurements += [(str(series), str(label), int(count)) for label, count in figures]

    # The library

    def control(self) -> World:
        """The same ranks with DistributedDataParallel in the library's place."""
        return replace(self, adapter=load_adapter("ddp"))

    def seeded(self, factory: Callable[[], T], offset: int = 0) -> Callable[[], T]:
        """`factory`, made to build the same thing on every call and on every rank."""

        def build() -> T:
            devices.seed(self.device, self.seed + offset)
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
        self._open.append(self.adapter.shard(recipe))
        return self._open[-1]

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
        """`Sharded.summon`, if the adapter declares all that these fields of `Summon` ask for."""
        request = Summon(**arguments)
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
        expected = replace(recipe, model=self.seeded(reference)) if reference else recipe
        return Trial(self, expected, sharded, probes[-1], local, exact)

    def close(self) -> None:
        while self._open:
            self._open.pop().close()

    # Refusals and warnings

    def is_refusal(self, situation: Situation, raised: BaseException) -> bool:
        """Whether `raised` is how the adapter says that its library words `situation`."""
        wording = self.adapter.wording.get(situation)
        return wording is not None and not isinstance(raised, Signal) and wording.matches(raised)

    @contextmanager
    def refuses(self, situation: Situation) -> Iterator[None]:
        """Require the block to raise the library's refusal of `situation`."""
        __tracebackhide__ = True
        try:
            yield
        except Signal:
            raise
        except Exception as raised:
            if not self.is_refusal(situation, raised):
                raise AssertionError(self._unmet(situation, repr(raised))) from raised
        else:
            raise AssertionError(self._unmet(situation, "no error"))

    @contextmanager
    def may_refuse(self, situation: Situation) -> Iterator[None]:
        """Let the library's refusal of `situation` end the block. Any other error goes on."""
        __tracebackhide__ = True
        try:
            yield
        except Exception as raised:
            if self.is_refusal(situation, raised):
                return
            if not isinstance(raised, AssertionError | Signal):
                raised.add_note(
                    f"If that is the library's refusal, add Situation.{situation.name} to the "
                    "adapter's `wording`."
                )
            raise

    @contextmanager
    def warns(self, situation: Situation) -> Iterator[None]:
        """Require the block to give the library's warning about `situation`."""
        __tracebackhide__ = True
        with _recorded_warnings() as caught:
            yield
        if not any(self.is_refusal(situation, each) for each in caught):
            raise AssertionError(self._unmet(situation, repr(caught or "no warning")))

    @contextmanager
    def never_warns(self, *situations: Situation) -> Iterator[None]:
        """Require the block to give none of the library's warnings about `situations`."""
        __tracebackhide__ = True
        with _recorded_warnings() as caught:
            yield
        for warning in caught:
            if any(self.is_refusal(situation, warning) for situation in situations):
                raise AssertionError(f"the library warned without cause: {warning}")

    def _unmet(self, situation: Situation, got: str) -> str:
        wording = self.adapter.wording.get(situation)
        says = f"expected {wording}" if wording else "the adapter's `wording` has no entry for it"
        return f"Situation.{situation.name} ({situation.meaning}): {says}; got {got}"
