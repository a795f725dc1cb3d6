"""memory: sharding must save what it promises."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torch.distributed import ProcessGroup

from fsdp_conformance.harness import (
    Capability,
    ClassPolicy,
    Level,
    Meter,
    Precision,
    Prefetch,
    Profile,
    Strategy,
    World,
    adam,
    clause,
    min_world_size,
    world_size,
)
from fsdp_conformance.models.stack import Stack
from fsdp_conformance.suites._bounds import DEPTHS, RESTING, WORKING
from fsdp_conformance.suites._cases import LOW, cases
from fsdp_conformance.suites._footprint import Footprint, Phase, read_steps, sizes_on
from fsdp_conformance.suites._gradients import LOCAL, SYNC
from fsdp_conformance.suites._units import may_refuse_policy

pytestmark = min_world_size(2)

BF16 = torch.bfloat16


@clause("memory.at_rest", Level.CORE)
@cases("units", nested=None, root_only=())
def test_at_rest(fsdp_world: World, units: tuple[str, ...] | None) -> None:
    """At rest a rank must hold one share of the parameters, one of the gradients while there are
    any, and one of each of the optimizer's moments, even if only the root is a unit.

    The moments may be there before the first step."""
    footprint = Footprint(fsdp_world, units=units, optimizer=adam)

    footprint.assert_holds(Phase.AFTER_SHARDING, 1 + footprint.early_moments)
    footprint.assert_holds(Phase.AFTER_STEP, 4)
    footprint.assert_holds(Phase.WITHOUT_GRADIENTS, 3)


@clause("memory.peaks", Level.CORE)
def test_peaks(fsdp_world: World) -> None:
    """The peaks of forward, evaluation and backward must grow with depth by no more than the
    shards, their gradients and the activations."""
    footprint = Footprint(fsdp_world)

    footprint.assert_sharded_training()
    footprint.assert_holds(Phase.EVALUATION_PEAK, 1)


@clause("memory.peaks_with_prefetch", Level.OPTIONAL)
@cases("prefetch", off=Prefetch.OFF, backward=Prefetch.BACKWARD, forward=Prefetch.FORWARD)
def test_peaks_with_prefetch(fsdp_world: World, prefetch: Prefetch) -> None:
    """Prefetching must gather a bounded number of units ahead, however deep the model is."""
    Footprint(fsdp_world, prefetch=prefetch).assert_sharded_training()


@clause("memory.frozen_layers", Level.CORE, profile=Profile.FINE_TUNING)
@cases(
    "pattern",
    first=(lambda index, depth: index == 0, 0),
    last=(lambda index, depth: index == depth - 1, 0),
    alternate=(lambda index, depth: index % 2 == 0, 0.5),
)
def test_frozen_layers(
    fsdp_world: World, pattern: tuple[Callable[[int, int], bool], float]
) -> None:
    """Whichever layers are trainable, frozen ones must be freed after their forward and their
    backward, and must hold no gradients."""
    trains, part = pattern

    def freeze(model: Stack) -> nn.Module:
        for index, layer in enumerate(model):
            layer.requires_grad_(trains(index, len(model)))
        return model

    # Only trainable layers fill the queue of pending reductions, so their number must not shrink.
    depths = (int(DEPTHS[0] / part), int(DEPTHS[1] / part)) if part else DEPTHS
    Footprint(fsdp_world, prepare=freeze, depths=depths).assert_sharded_training(trainable=part)


@clause("memory.start_up", Level.OPTIONAL, needs=[Capability.LOW_MEMORY_START])
def test_start_up(fsdp_world: World) -> None:
    """While a CPU model is sharded, the device must hold no more than the shards and a few
    units."""
    Footprint(fsdp_world).assert_holds(Phase.SHARDING_PEAK, 1)


@clause("memory.start_up_from_meta", Level.OPTIONAL, needs=[Capability.META_INIT])
def test_start_up_from_meta(fsdp_world: World) -> None:
    """While a model from the meta device is sharded and initialised, the device must hold no more
    than the shards and a few units."""
    Footprint(fsdp_world, meta_init=True).assert_holds(Phase.SHARDING_PEAK, 1)


@clause("memory.releases_original", Level.CORE)
def test_releases_original(fsdp_world: World) -> None:
    """A model that was on the device before it was sharded must leave only its shards there."""
    footprint = Footprint(fsdp_world, prepare=lambda model: model.to(fsdp_world.device))

    footprint.assert_holds(Phase.AFTER_SHARDING, 1)


@clause("memory.unmatched_policy", Level.OPTIONAL, needs=[Capability.CLASS_POLICY])
def test_unmatched_policy(fsdp_world: World) -> None:
    """A policy that matches no module may be refused. If it is not, the whole model may be gathered
    at once, but must still be divided at rest."""
    with may_refuse_policy(fsdp_world, nn.Conv1d):
        footprint = Footprint(fsdp_world, units=ClassPolicy((nn.Conv1d,)))

        footprint.assert_holds(Phase.AFTER_STEP, 2)
        footprint.assert_holds(Phase.WITHOUT_GRADIENTS, 1)


@clause("memory.grad_op", Level.OPTIONAL, needs=[Capability.SHARD_GRAD_OP])
@cases("precision", fp32=None, bf16=LOW)
def test_grad_op(fsdp_world: World, precision: Precision | None) -> None:
    """Without resharding after forward, a rank must hold only one whole copy, in the dtype that it
    computes in, and only until backward. Gradients must not be whole for all layers at once.

    Mixed precision may add its low-precision copy of the shards."""
    dtype = BF16 if precision else torch.float32
    footprint = Footprint(fsdp_world, strategy=Strategy.GRAD_OP, precision=precision, dtype=dtype)
    low = 0.5 if precision else 0

    footprint.assert_holds(Phase.AFTER_FORWARD, 1 + low, wholes=dtype.itemsize / 4)
    footprint.assert_holds(Phase.BACKWARD_PEAK, 2 + low, wholes=dtype.itemsize / 4)
    footprint.assert_holds(Phase.AFTER_BACKWARD, 2 + low)


@clause("memory.no_shard", Level.OPTIONAL, needs=[Capability.NO_SHARD])
def test_no_shard(fsdp_world: World) -> None:
    """Without sharding a rank must hold no more than the parameters, their gradients, and one copy
    of those to reduce."""
    footprint = Footprint(fsdp_world, strategy=Strategy.NONE)

    footprint.assert_holds(Phase.FORWARD_PEAK, 0, wholes=2)
    footprint.assert_holds(Phase.BACKWARD_PEAK, 0, wholes=3)


@clause("memory.hybrid", Level.OPTIONAL, needs=[Capability.HYBRID])
@world_size(4)
def test_hybrid(fsdp_world: World) -> None:
    """Under hybrid sharding a rank must hold what it would in a world of one replica."""
    Footprint(fsdp_world, replicas=2).assert_sharded_training()


@clause("memory.offload", Level.OPTIONAL, needs=[Capability.CPU_OFFLOAD])
def test_offload(fsdp_world: World) -> None:
    """Under CPU offload, what the device holds must grow with depth by the activations alone,
    and during backward by the shards of the gradients."""
    footprint = Footprint(fsdp_world, cpu_offload=True, optimizer=adam)

    for when in (Phase.AFTER_SHARDING, Phase.FORWARD_PEAK, Phase.AFTER_BACKWARD, Phase.AFTER_STEP):
        footprint.assert_holds(when, 0)
    footprint.assert_holds(Phase.BACKWARD_PEAK, 1)


@clause("memory.offload_in_backward", Level.RECOMMENDED, needs=[Capability.CPU_OFFLOAD])
def test_offload_in_backward(fsdp_world: World) -> None:
    """Under CPU offload, a unit's gradient should leave the device once it is reduced, and not only
    when backward is over."""
    Footprint(fsdp_world, cpu_offload=True).assert_holds(Phase.BACKWARD_PEAK, 0)


@clause("memory.mixed_precision", Level.OPTIONAL, needs=[Capability.MIXED_PRECISION])
def test_mixed_precision(fsdp_world: World) -> None:
    """Mixed precision may add a low-precision copy of the shards, and must add nothing else."""
    Footprint(fsdp_world, precision=LOW, dtype=BF16).assert_mixed_precision()


@clause("memory.low_precision_masters", Level.OPTIONAL, needs=[Capability.LOW_PRECISION_MASTERS])
def test_low_precision_masters(fsdp_world: World) -> None:
    """A model that is built in bf16 must take half the bytes, in its parameters, its gradients and
    its optimizer's state."""
    footprint = Footprint(fsdp_world, prepare=lambda m: m.to(BF16), dtype=BF16, optimizer=adam)

    footprint.gradient_buffer *= 0.5
    footprint.assert_holds(Phase.AFTER_SHARDING, 0.5 * (1 + footprint.early_moments))
    footprint.assert_holds(Phase.AFTER_STEP, 2)


@clause(
    "memory.wide_reduction",
    Level.RECOMMENDED,
    needs=[Capability.LOW_PRECISION_MASTERS, Capability.REDUCE_DTYPE],
)
@world_size(4)
@cases("replicas", flat=None, hybrid=2)
def test_wide_reduction(fsdp_world: World, replicas: int | None) -> None:
    """Where a model that is built in bf16 reduces in fp32, a unit's fp32 gradient should be freed
    once it is reduced and cast, and not only when backward is over."""
    footprint = Footprint(
        fsdp_world,
        prepare=lambda model: model.to(BF16),
        dtype=BF16,
        precision=Precision(reduce=torch.float32),
        replicas=replicas,
    )

    footprint.assert_holds(Phase.BACKWARD_PEAK, 1)


@clause("memory.accumulation", Level.CORE)
def test_accumulation(fsdp_world: World) -> None:
    """Gradients that accumulate without `no_sync` must stay sharded."""
    footprint = Footprint(fsdp_world, first=SYNC)

    footprint.assert_holds(Phase.BETWEEN_PASSES, 2)
    footprint.assert_holds(Phase.BACKWARD_PEAK, 2)


@clause("memory.no_sync", Level.OPTIONAL, needs=[Capability.NO_SYNC])
def test_no_sync(fsdp_world: World) -> None:
    """Under `no_sync` a rank may hold whole gradients, but must still free the parameters. The
    backward that reduces them must leave only shards."""
    footprint = Footprint(fsdp_world, first=LOCAL)

    footprint.assert_holds(Phase.BETWEEN_PASSES, 1, wholes=1)
    footprint.assert_holds(Phase.AFTER_BACKWARD, 2)


@clause("memory.checkpointing", Level.CORE)
def test_checkpointing(fsdp_world: World) -> None:
    """Under activation checkpointing each layer must keep only its input, and a recomputed layer
    must be freed again."""
    Footprint(fsdp_world, wide_batch=True, checkpointed=True).assert_sharded_training()


@clause("memory.checkpointing_low_precision", Level.OPTIONAL, needs=[Capability.MIXED_PRECISION])
def test_checkpointing_low_precision(fsdp_world: World) -> None:
    """Under mixed precision, checkpointed inputs must be kept in the low precision, and
    recomputation must see the dtypes that forward saw.

    torch's checkpoint raises if a recomputed tensor has another dtype."""
    footprint = Footprint(fsdp_world, wide_batch=True, checkpointed=True, precision=LOW, dtype=BF16)

    footprint.assert_holds(Phase.AFTER_FORWARD, 1.5)


@clause("memory.steady", Level.CORE)
def test_steady(fsdp_world: World) -> None:
    """Once the optimizer has its state, no reading may grow from step to step: a rank must hold
    the same at each point of every later step."""
    world, sizes = fsdp_world, sizes_on(fsdp_world)
    x = torch.ones(1, sizes.width, device=world.device)
    meter = Meter(world.device)
    model = world.shard(world.recipe(lambda: Stack(4, sizes.width), Stack.units(4), optimizer=adam))

    early = read_steps(meter, model, x, steps=3)
    late = read_steps(meter, model, x, steps=6)

    grown = {when: late[when] - early[when] for when in early if late[when] > early[when]}
    assert not grown, f"over six steps, these readings grew by so many bytes: {grown}"


@clause("memory.below_ddp", Level.CORE)
def test_below_ddp(fsdp_world: World) -> None:
    """Training a deep model under Adam must peak lower than under DistributedDataParallel, which is
    measured beside it: by all but a rank's share of four copies of the model, less a few units."""
    sizes, depth = sizes_on(fsdp_world), DEPTHS[1]
    x = torch.ones(1, sizes.width, device=fsdp_world.device)

    def peak(world: World, series: str) -> int:
        meter = Meter(world.device)
        recipe = world.recipe(lambda: Stack(depth, sizes.width), Stack.units(depth), optimizer=adam)
        readings = read_steps(meter, world.shard(recipe), x)
        world.record(series, readings.items())
        return max(readings.values())

    allowed = Meter(fsdp_world.device).workspace + 4 * depth * sizes.rounding(sizes.share)

    ours, ddp = peak(fsdp_world, "memory"), peak(fsdp_world.control(), "ddp memory")

    most = ddp - (4 * depth * (1 - 1 / fsdp_world.size) - WORKING) * sizes.unit + allowed
    assert ours <= most, f"the peak is {ours} bytes against DDP's {ddp}, and may be {most:.0f}"


@clause("memory.reading_state", Level.OPTIONAL, needs=[Capability.STATE_DICT])
def test_reading_state(fsdp_world: World) -> None:
    """A state dict that its caller has dropped must leave nothing on the device, however often one
    is read. Lasting buffers of the size of two units are allowed for."""
    world, sizes = fsdp_world, sizes_on(fsdp_world)
    x = torch.ones(1, sizes.width, device=world.device)
    meter = Meter(world.device)
    model = world.shard(world.recipe(lambda: Stack(6, sizes.width), Stack.units(6)))
    read_steps(meter, model, x, steps=1)
    before = meter.held()

    for _ in range(3):
        model.state_dict()

    growth, limit = meter.held() - before, RESTING * sizes.unit
    assert growth <= limit, f"after three readings the device holds {growth} bytes more"


@clause("memory.saving_grows", Level.OPTIONAL, needs=[Capability.SUBGROUP])
@world_size(4)
def test_saving_grows(fsdp_world: World) -> None:
    """Against data parallelism, which holds four whole copies under Adam, the peak of training
    must save all but a rank's share of them, less a few units. So the saving must grow with the
    model and with the world."""
    world, sizes = fsdp_world, sizes_on(fsdp_world)
    x = torch.ones(1, sizes.width, device=world.device)

    def saving(depth: int, group: ProcessGroup) -> int:
        meter = Meter(world.device)
        build, units = lambda: Stack(depth, sizes.width), Stack.units(depth)
        model = world.shard(world.recipe(build, units, optimizer=adam, group=group))
        saved = 4 * depth * sizes.unit - read_steps(meter, model, x)[Phase.BACKWARD_PEAK]
        least = (4 * depth * (1 - 1 / group.size()) - WORKING) * sizes.unit
        least -= meter.workspace + 4 * depth * sizes.rounding(sizes.share)
        assert saved >= least, (
            f"{depth} layers on {group.size()} ranks save {saved}, not {least:.0f}"
        )
        return saved

    pair = world.subgroup([[0, 1], [2, 3]])
    savings = [saving(DEPTHS[0], pair), saving(DEPTHS[1], pair), saving(DEPTHS[1], world.group)]

    assert savings[0] < savings[1] < savings[2], f"the savings must grow, but are {savings}"


@clause(
    "memory.summon_offload", Level.RECOMMENDED, needs=[Capability.SUMMON, Capability.SUMMON_OFFLOAD]
)
def test_summon_offload(fsdp_world: World) -> None:
    """While a summon has the whole parameters on the CPU, the device should not hold them too.
    Working buffers of the size of two units are allowed for."""
    world, depth, sizes = fsdp_world, 8, sizes_on(fsdp_world)
    meter = Meter(world.device)
    sharded = world.shard(world.recipe(lambda: Stack(depth, sizes.width), Stack.units(depth)))
    before = meter.held()

    with world.summon(sharded, offload_to_cpu=True):
        growth = meter.held() - before

    limit = RESTING * sizes.unit
    assert growth <= limit, f"in the summon the device holds {growth} bytes more, over {limit}"
