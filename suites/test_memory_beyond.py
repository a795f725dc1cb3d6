"""memory: the host's, and the peaks of what is done besides training."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fsdp_conformance.harness import (
    Capability,
    HostMeter,
    Level,
    Meter,
    Profile,
    Sharded,
    Situation,
    Strategy,
    World,
    adam,
    clause,
    min_world_size,
    world_size,
)
from fsdp_conformance.models.stack import Stack
from fsdp_conformance.suites._bounds import DEPTHS, Sizes
from fsdp_conformance.suites._cases import LOW, Arguments, cases, total, when
from fsdp_conformance.suites._footprint import Footprint, Phase, assert_within, read_steps, sizes_on
from fsdp_conformance.suites._saving import SHARDED

pytestmark = min_world_size(2)


def stack(
    world: World, depth: int, sizes: Sizes, dtype: torch.dtype | None = None, **more: Any
) -> Sharded:
    build, units = lambda: Stack(depth, sizes.width).to(dtype), Stack.units(depth)
    return world.shard(world.recipe(build, units, **more))


def ones(world: World, sizes: Sizes, **more: Any) -> torch.Tensor:
    dtype = more["precision"].param if "precision" in more else more.get("dtype")
    return torch.ones(1, sizes.width, device=world.device, dtype=dtype)


def assert_host_holds(world: World, shares: float, **more: Any) -> None:
    """After a step, and after the gradients are dropped."""
    __tracebackhide__ = True
    world.require_accelerator("telling the host's memory from the device's")
    sizes, held = sizes_on(world), []
    for depth in DEPTHS:
        with HostMeter() as meter:
            model = stack(world, depth, sizes, **more)
            gc.collect()
            readings = read_steps(meter, model, ones(world, sizes))
        held.append(max(readings[Phase.AFTER_STEP], readings[Phase.WITHOUT_GRADIENTS]))
    assert_within(
        sizes,
        "after a step, on the host",
        held,
        sizes.layer(shares),
        sizes.spare(False),
        place="host",
    )


@clause("memory.host", Level.CORE, since="0.2.1")
def test_host(fsdp_world: World) -> None:
    """Without offload, a rank's host must keep nothing that grows with the model, pinned or not:
    not the plain model that it was built from either."""
    assert_host_holds(fsdp_world, 0, optimizer=adam)


@clause("memory.host_offload", Level.OPTIONAL, needs=[Capability.CPU_OFFLOAD], since="0.2.1")
@world_size(4)
def test_host_offload(fsdp_world: World) -> None:
    """Under offload, a rank's host must hold no more than its shares of the parameters and of the
    gradients, and one more copy of each for transfers."""
    assert_host_holds(fsdp_world, 4, cpu_offload=True)


def _train(model: Sharded, x: torch.Tensor, sync: bool = True) -> None:
    with nullcontext() if sync else model.no_sync():
        model.backward(total(model.forward(x)))
    model.backward(total(model.forward(x)))
    model.step()
    model.zero_grad()


@torch.no_grad()
def _evaluate(model: Sharded, x: torch.Tensor) -> None:
    model.forward(x)


def _drop_forward(model: Sharded, x: torch.Tensor) -> None:
    model.forward(x)


ROUNDS: dict[str, tuple[Callable[[Sharded, torch.Tensor], None], Arguments]] = {
    "plain": (_train, {}),
    "no_sync": (partial(_train, sync=False), {}),
    "evaluation": (_evaluate, {}),
    "dropped_forward": (_drop_forward, {}),
    "bf16": (_train, {"precision": LOW}),
    "offload": (_train, {"cpu_offload": True}),
    "grad_op": (_train, {"strategy": Strategy.GRAD_OP}),
    "offload_no_sync": (partial(_train, sync=False), {"cpu_offload": True, "precision": LOW}),
    "hybrid": (_train, {"replicas": 1}),
}


def _syncing(round: tuple[object, Arguments], **_: object) -> list[Capability]:
    return [Capability.NO_SYNC] * isinstance(round[0], partial)


@clause(
    "memory.no_leaks",
    Level.OPTIONAL,
    uses=_syncing,
    since="0.2.1",
)
@cases("round", **ROUNDS)
def test_no_leaks(fsdp_world: World, round: tuple[Callable[..., None], Arguments]) -> None:
    """The device and the host must not hold more from one round to the next, without the garbage
    collector's help: in training under any option, in evaluation, or over forwards whose results
    are dropped."""
    world, sizes, (act, options) = fsdp_world, sizes_on(fsdp_world), round
    world.require(*_syncing(round))
    x, device, held = ones(world, sizes, **options), Meter(world.device), []
    with HostMeter() as host:
        model = stack(world, 3, sizes, **options)
        gc.disable()  # The end of the case enables it.
        for _ in range(2):
            for _ in range(3):
                act(model, x)
            held.append({"device": device.held(), "host": host.held()})

    grown = {
        place: late - held[0][place] for place, late in held[1].items() if late > held[0][place]
    }
    assert not grown, f"over three rounds, these grew by so many bytes: {grown}"


def _objects() -> int:
    """Those that the garbage collector knows, and the entries of the containers among them."""
    gc.collect()
    containers = (list, dict, set, deque)
    return sum(1 + len(each) if type(each) in containers else 1 for each in gc.get_objects())


@clause("memory.objects", Level.RECOMMENDED, since="0.2.1")
def test_objects(fsdp_world: World) -> None:
    """Steps should not leave more and more Python objects behind, such as hooks, events or records
    of what ran, which make each step slower than the last.

    What is added to a container that was made on import is seen only if it is a container
    itself."""
    world, sizes, steps, counts = fsdp_world, sizes_on(fsdp_world), 4, []
    model, x = stack(world, 3, sizes), ones(world, sizes)

    for _ in range(4):
        for _ in range(steps):
            _train(model, x)
        counts.append(_objects())

    least = min(late - early for early, late in pairwise(counts)) / steps
    assert least < 1, f"each step leaves at least {least:.0f} more objects behind"


def assert_peak_rises(world: World, what: str, shares: float, ready: Any, **more: Any) -> None:
    """`ready` gives what to measure. It takes a stack that has had a step under Adam, and what
    builds a plain state for it. Afterwards the device may hold no more than before."""
    __tracebackhide__ = True
    sizes, rises, kept = sizes_on(world), [], []
    for depth in DEPTHS:
        meter = Meter(world.device)
        model = stack(world, depth, sizes, optimizer=adam, **more)
        read_steps(meter, model, ones(world, sizes, **more), steps=1)
        act = ready(model, lambda depth=depth: Stack(depth, sizes.width).state_dict())
        before = meter.held()
        meter.peak()
        act()
        rises.append(meter.peak() - before)
        del act
        gc.collect()
        kept.append(meter.held() - before)
    assert_within(sizes, f"after {what}", kept, sizes.layer(0), sizes.spare(working=False))
    scalars = 4 * sizes.granularity.block  # Such as a norm for each parameter.
    layer = sizes.layer(shares) + scalars
    assert_within(sizes, f"the peak of {what}", rises, layer, sizes.spare(working=True))


@clause("memory.loading", Level.RECOMMENDED, since="0.2.1")
@cases("capability", everywhere=Capability.LOAD_STATE_DICT, from_rank0=Capability.BROADCAST_LOAD)
def test_loading(fsdp_world: World, capability: Capability) -> None:
    """While a whole state is loaded from the host, the device should hold only a few units more
    than before, however deep the model is."""
    world = fsdp_world
    world.require(capability)

    def ready(model: Sharded, plain: Callable[[], dict[str, Any]]) -> Callable[[], None]:
        if capability == Capability.LOAD_STATE_DICT:
            return lambda: model.load_state_dict(plain())
        return lambda: model.load_from_rank0({} if world.rank else plain())

    assert_peak_rises(world, "loading", 0, ready)


@clause(
    "memory.loading_optimizer", Level.RECOMMENDED, needs=[Capability.OPTIMIZER_STATE], since="0.2.1"
)
@world_size(4)
def test_loading_optimizer(fsdp_world: World) -> None:
    """While an optimizer's whole state is loaded from the host, the device should hold no more than
    two further copies of the rank's moments, and a few units."""

    def ready(model: Sharded, _: object) -> Callable[[], None]:
        state = tree_map_only(torch.Tensor, torch.Tensor.cpu, model.optimizer_state())
        return lambda: model.load_optimizer_state(state)

    assert_peak_rises(fsdp_world, "loading", 4, ready)


@clause(
    "memory.clipping",
    Level.RECOMMENDED,
    needs=[Capability.CLIP],
    uses=when(Capability.LOW_PRECISION_MASTERS, dtype=torch.bfloat16),
    since="0.2.1",
)
@cases("dtype", fp32=torch.float32, bf16=torch.bfloat16)
def test_clipping(fsdp_world: World, dtype: torch.dtype) -> None:
    """Clipping should neither gather the gradients nor copy them all at once, not even to widen
    them."""
    world = fsdp_world
    world.require(*[Capability.LOW_PRECISION_MASTERS] * (dtype == torch.bfloat16))

    def ready(model: Sharded, _: object) -> Callable[[], object]:
        model.backward(total(model.forward(ones(world, sizes_on(world), dtype=dtype))))
        return lambda: model.clip_grad_norm(0.01, 2.0)

    assert_peak_rises(world, "clipping", 0, ready, dtype=dtype)


@clause(
    "memory.lora",
    Level.RECOMMENDED,
    needs=[Capability.PARTLY_FROZEN],
    profile=Profile.FINE_TUNING,
    since="0.2.1",
)
@cases("checkpointed", stored=False, recomputed=True)
def test_lora(fsdp_world: World, checkpointed: bool) -> None:
    """Units of which only a small part is trainable should be freed after their forward and their
    backward like any other, and should hold no more than a share of gradients each."""

    def biases_only(model: Stack) -> Stack:
        for name, weight in model.named_parameters():
            weight.requires_grad_(name.endswith("bias"))
        return model

    footprint = Footprint(fsdp_world, prepare=biases_only, checkpointed=checkpointed)
    footprint.assert_sharded_training()


@clause("memory.rank0_state", Level.OPTIONAL, needs=[Capability.RANK0_STATE_DICT], since="0.2.1")
def test_rank0_state(fsdp_world: World) -> None:
    """While rank 0 takes the whole state to its host, each device, and each other rank's host,
    must hold no more than a few units besides its shards."""
    world, peaks = fsdp_world, []

    def ready(model: Sharded, _: object) -> Callable[[], None]:
        def save() -> None:
            with HostMeter() as host:
                model.rank0_state_dict()
            peaks.append(host.peak() if world.rank else 0)

        return save

    assert_peak_rises(world, "saving", 0, ready, rank0_state=True)
    sizes = sizes_on(world)
    assert_within(sizes, "the host's peak", peaks, sizes.layer(0), sizes.spare(True), place="host")


@clause("memory.sharded_checkpoint", Level.OPTIONAL, needs=SHARDED.needs, since="0.2.1")
@world_size(4)
@cases("optimizer", model=False, with_optimizer=True)
@cases("loads", saving=False, loading=True)
def test_sharded_checkpoint(
    fsdp_world: World, tmp_path: Path, loads: bool, optimizer: bool
) -> None:
    """While a sharded checkpoint is saved or loaded, the device may hold two more copies of the
    rank's shards of what is in it, and a few units. So it must not gather the model or the moments.

    One copy is for the checkpoint's layout, and one for the way from there to the library's own."""
    folders = (tmp_path / str(depth) for depth in DEPTHS)

    def ready(model: Sharded, _: object) -> Callable[[], None]:
        folder = next(folders)
        if loads:
            model.save_shards(folder, optimizer)
        return partial(model.load_shards if loads else model.save_shards, folder, optimizer)

    assert_peak_rises(fsdp_world, "loading" if loads else "saving", 6 if optimizer else 2, ready)


@clause("memory.moving", Level.RECOMMENDED, needs=[Capability.ROOT_MODULE], since="0.2.1")
def test_moving(fsdp_world: World) -> None:
    """A sharded model that is moved to the CPU should leave nothing on the device that grows with
    it, and should come back with a peak of no more than its shards, unless it refuses to move."""
    world, sizes = fsdp_world, sizes_on(fsdp_world)
    left, peaks = [], []

    for depth in DEPTHS:
        meter = Meter(world.device)
        model = stack(world, depth, sizes)
        read_steps(meter, model, ones(world, sizes), steps=1)
        with world.may_refuse(Situation.CONVERSION):
            model.root_module().cpu()
            left.append(meter.held())
            meter.peak()
            model.root_module().to(world.device)
            peaks.append(meter.peak())

    if peaks:
        buffer = float(world.supports(Capability.GRADIENT_BUFFER))
        spare = sizes.spare(working=False)
        assert_within(sizes, "after moving to the CPU", left, sizes.layer(buffer), spare)
        assert_within(sizes, "the peak of moving back", peaks, sizes.layer(1 + buffer), spare)
