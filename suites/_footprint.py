"""Measure a stack of equal layers at two depths, and bound the bytes by formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness import (
    Capability,
    HostMeter,
    Meter,
    OptimizerFactory,
    Policy,
    Sharded,
    Strategy,
    World,
    sgd,
)
from fsdp_conformance.models.stack import SAVED, Stack
from fsdp_conformance.suites._bounds import DEPTHS, Sizes
from fsdp_conformance.suites._cases import Plan, no_plan, total
from fsdp_conformance.suites._stepping import EarlyState


class Phase(StrEnum):
    """When bytes are read. Messages and reports use these words."""

    SHARDING_PEAK = "the peak of sharding"
    AFTER_SHARDING = "after sharding"
    BETWEEN_PASSES = "between backward passes"
    FORWARD_PEAK = "the peak of forward"
    AFTER_FORWARD = "after forward"
    BACKWARD_PEAK = "the peak of backward"
    AFTER_BACKWARD = "after backward"
    AFTER_STEP = "after the step"
    WITHOUT_GRADIENTS = "without gradients"
    EVALUATION_PEAK = "the peak of evaluation"


_WITH_GRADIENTS = {
    Phase.BETWEEN_PASSES,
    Phase.BACKWARD_PEAK,
    Phase.AFTER_BACKWARD,
    Phase.AFTER_STEP,
}
_WITH_ACTIVATIONS = {Phase.FORWARD_PEAK, Phase.AFTER_FORWARD, Phase.BACKWARD_PEAK}
_WORKING = _WITH_ACTIVATIONS | {Phase.SHARDING_PEAK, Phase.EVALUATION_PEAK}
"""Units may be gathered, or on their way to being reduced."""

Readings = dict[Phase, int]


def sizes_on(
    world: World, ranks: int | None = None, *, wide_batch: bool = False, gathered: bool = False
) -> Sizes:
    granularity = world.granularity()
    return Sizes.fit(ranks or world.size, granularity, wide_batch=wide_batch, gathered=gathered)


def read_steps(
    meter: Meter | HostMeter, model: Sharded, x: Tensor, first: bool | None = None, steps: int = 2
) -> Readings:
    """The readings of the last of `steps`. With `first`, each step has another backward before,
    which is under `no_sync` if that is false."""
    readings = {}
    for _ in range(steps):
        if first is not None:
            with nullcontext() if first else model.no_sync():
                model.backward(total(model.forward(x)))
            readings[Phase.BETWEEN_PASSES] = meter.held()
        meter.peak()
        loss = total(model.forward(x))
        readings |= {Phase.FORWARD_PEAK: meter.peak(), Phase.AFTER_FORWARD: meter.held()}
        model.backward(loss)
        del loss
        readings |= {Phase.BACKWARD_PEAK: meter.peak(), Phase.AFTER_BACKWARD: meter.held()}
        model.step()
        readings[Phase.AFTER_STEP] = meter.held()
        model.zero_grad()
        readings[Phase.WITHOUT_GRADIENTS] = meter.held()
    return readings


def assert_within(
    sizes: Sizes,
    when: str,
    held: Sequence[int],
    layer: float,
    spare: float,
    depths: tuple[int, int] = DEPTHS,
    place: str = "device",
) -> None:
    """Bound the bytes at two depths: by what one more layer may add, and in all."""
    __tracebackhide__ = True
    unit, (few, many), (shallow, deep) = sizes.unit, depths, held
    added = (deep - shallow) / (many - few)
    if added > layer:
        raise AssertionError(
            f"{when}: each layer of {unit} bytes adds {added:.0f} on this rank "
            f"({added / unit:.2f}× its size), and may add {layer:.0f}"
        )
    if deep > (limit := many * layer + spare):
        raise AssertionError(
            f"{when}: the {place} holds {deep} bytes for {many} layers of {unit}, "
            f"and may hold {limit:.0f}"
        )


class Footprint:
    """Collective: what this rank's device holds while a stack is sharded and trained."""

    def __init__(
        self,
        world: World,
        *,
        prepare: Callable[[Stack], nn.Module] = lambda model: model,
        units: Sequence[str] | Policy | None = None,
        first: bool | None = None,
        wide_batch: bool = False,
        checkpointed: bool = False,
        dtype: torch.dtype = torch.float32,
        depths: tuple[int, int] = DEPTHS,
        optimizer: OptimizerFactory = sgd,
        plan: Plan = no_plan,
        evaluates: bool = True,
        **more: Any,
    ) -> None:
        """`dtype` is the input's, `first` goes to `read_steps` and `more` to the recipe."""
        self.sizes = sizes = sizes_on(
            world,
            world.size // (more.get("replicas") or 1),
            wide_batch=wide_batch,
            gathered=first is False or more.get("strategy", Strategy.FULL) != Strategy.FULL,
        )
        self._depths = depths
        buffered = world.supports(Capability.GRADIENT_BUFFER) and not more.get("cpu_offload")
        self.gradient_buffer = float(buffered)
        """The shares that are held for gradients even while there are none."""
        self._saved = 1 if checkpointed or more.get("activation_checkpointing") else SAVED
        self._itemsize = dtype.itemsize
        self._readings: list[Readings] = []
        x = torch.ones(sizes.rows, sizes.width, dtype=dtype, device=world.device)
        for depth in depths:

            def build(depth: int = depth) -> nn.Module:
                with torch.device("meta" if more.get("meta_init") else "cpu"):
                    return prepare(Stack(depth, sizes.width, checkpointed=checkpointed))

            factory, chosen = EarlyState(optimizer), Stack.units(depth) if units is None else units
            recipe = world.recipe(build, chosen, optimizer=factory, **plan(depth), **more)
            meter = Meter(world.device)
            self._workspace = meter.workspace
            model = world.shard(recipe)
            self.early_moments = factory.moments()
            """Those that the optimizer has before its first step."""
            readings = {Phase.SHARDING_PEAK: meter.peak(), Phase.AFTER_SHARDING: meter.held()}
            readings |= read_steps(meter, model, x, first)
            if evaluates:
                meter.peak()
                with torch.no_grad():
                    model.forward(x)
                readings[Phase.EVALUATION_PEAK] = meter.peak()
            self._readings.append(readings)

    def assert_holds(self, when: Phase, shares: float, wholes: float = 0) -> None:
        """Each layer costs at most this many of a rank's shares, and this many whole copies."""
        __tracebackhide__ = True
        shares += 0 if when in _WITH_GRADIENTS else self.gradient_buffer
        in_pass = when in _WITH_ACTIVATIONS
        layer = self.sizes.layer(
            shares, wholes, self._saved * in_pass, self._itemsize, self._depths
        )
        working = when in _WORKING
        spare = self.sizes.spare(working) + self._workspace * working
        held = [readings[when] for readings in self._readings]
        try:
            assert_within(self.sizes, when, held, layer, spare, self._depths)
        except AssertionError as error:
            added = (held[1] - held[0]) / (self._depths[1] - self._depths[0])
            one_share_more = layer < added <= layer + self.sizes.share
            if one_share_more and not (self.gradient_buffer or when in _WITH_GRADIENTS):
                error.add_note(
                    "If that share is a lasting one of gradients, declare gradient_buffer."
                )
            raise

    def assert_sharded_training(self, trainable: float = 1) -> None:
        """The bounds of full sharding under SGD, where this part of the layers is trainable."""
        __tracebackhide__ = True
        self.gradient_buffer *= trainable
        for when in (Phase.BACKWARD_PEAK, Phase.AFTER_BACKWARD):
            self.assert_holds(when, 1 + trainable)
        for when in (Phase.WITHOUT_GRADIENTS, Phase.FORWARD_PEAK, Phase.AFTER_FORWARD):
            self.assert_holds(when, 1)

    def assert_mixed_precision(self) -> None:
        """The same bounds, with room for a copy of the shards in 16 bits."""
        __tracebackhide__ = True
        self.assert_holds(Phase.BACKWARD_PEAK, 2.5)
        self.assert_holds(Phase.WITHOUT_GRADIENTS, 1.5)
        self.assert_holds(Phase.FORWARD_PEAK, 1.5)
