"""sync: starting every rank from the first rank's parameters and buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fsdp_conformance.harness import (
    Capability,
    ClassPolicy,
    Effect,
    Level,
    Policy,
    Trial,
    World,
    assert_same_tensors,
    clause,
    min_world_size,
    record_collectives,
)
from fsdp_conformance.models import Dense, Nested
from fsdp_conformance.suites._cases import Arguments, cases, each_option, when
from fsdp_conformance.suites._checks import CPU, copies, require_ranks_differ, shards
from fsdp_conformance.suites._units import wrap_all

SYNC = Capability.SYNC_MODULE_STATES

each_wrapping = cases("units", single=(), nested=Nested.UNITS, policy=ClassPolicy((Dense,)))


def tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def own_model(world: World) -> Callable[[], Nested]:
    """Collective: a factory of this rank's own model, proved to differ from rank 0's throughout."""
    factory = world.seeded(Nested, offset=world.rank)
    require_ranks_differ(world, tensors(factory()), "the models' tensors")
    return factory


def assert_starts_as(trial: Trial, source: nn.Module) -> None:
    """Collective: every parameter and buffer is exactly that of `source`, also unsaved buffers."""
    __tracebackhide__ = True
    buffers = trial.probe.buffers()
    expected = {name: each.to(buffers[name].dtype) for name, each in source.named_buffers()}
    assert_same_tensors(buffers, expected, "wrong buffers after wrapping")
    state = trial.sharded.full_state()
    parameters = dict(source.named_parameters())
    actual = {name: state[name] for name in parameters}
    assert_same_tensors(actual, parameters, "wrong parameters after wrapping")


@clause(
    "sync.from_rank0",
    Level.OPTIONAL,
    needs=[SYNC, Capability.WRAP],
    uses=when(Capability.DEVICE_ID, on_device=False),
)
@each_option
@cases("units", single=(), nested=Nested.UNITS)
@cases("on_device", on_device=True, device_id=False)
def test_from_rank0(
    fsdp_world: World, on_device: bool, units: Sequence[str], options: Arguments
) -> None:
    """With `sync_module_states`, models that differ by rank must all get exactly rank 0's
    parameters and buffers, whether they are on the device already or moved by `device_id`."""
    world = fsdp_world
    options = {**options, "sync_module_states": True}

    def by_hand(model: nn.Module) -> nn.Module:
        model.to(world.device if on_device else CPU)
        device_id = None if on_device else world.device
        return wrap_all(world, model, units, device_id=device_id, **options)

    recipe = world.recipe(own_model(world), units, **options)
    trial = world.trial(recipe, by_hand=by_hand, reference=Nested)

    assert_starts_as(trial, world.seeded(Nested)())
    trial.train(2)


@clause("sync.frozen_parameters", Level.OPTIONAL, needs=[SYNC])
@cases("units", nested=Nested.UNITS, policy=ClassPolicy((Dense,)))
def test_frozen_parameters(fsdp_world: World, units: Sequence[str] | Policy) -> None:
    """`sync_module_states` must reach every unit, however it was chosen, and parameters that
    require no gradient as well as those that do."""
    world = fsdp_world
    own = own_model(world)

    def freeze(model: Nested) -> Nested:
        model.inner.core.requires_grad_(False)
        return model

    recipe = world.recipe(lambda: freeze(own()), units, sync_module_states=True)
    trial = world.trial(recipe, reference=lambda: freeze(Nested()))

    assert_starts_as(trial, world.seeded(Nested)())
    trial.train(2)


@clause("sync.from_meta", Level.OPTIONAL, needs=[SYNC, Capability.META_INIT])
@min_world_size(2)
@each_option
@each_wrapping
def test_from_meta(fsdp_world: World, units: Sequence[str] | Policy, options: Arguments) -> None:
    """With real weights on rank 0 only and the meta device elsewhere, `sync_module_states` must
    give every rank exactly rank 0's parameters and buffers."""
    world = fsdp_world
    # The seed differs by rank, so that initialising a meta module cannot repeat rank 0's values.
    own = own_model(world)

    def build() -> nn.Module:
        with torch.device("meta" if world.rank else "cpu"):
            return own()

    recipe = world.recipe(build, units, sync_module_states=True, meta_init=True, **options)
    trial = world.trial(recipe, reference=Nested)

    assert_starts_as(trial, world.seeded(Nested)())
    trial.train(2)


@clause("sync.within_group", Level.OPTIONAL, needs=[SYNC], uses=[Capability.SUBGROUP])
@min_world_size(2)
def test_within_group(fsdp_world: World) -> None:
    """In a process group of its own, a model must start from that group's first rank."""
    world = fsdp_world
    group = world.subgroup([range(0, world.size, 2), range(1, world.size, 2)])
    source = world.seeded(Nested, offset=world.rank % 2)

    recipe = world.recipe(own_model(world), Nested.UNITS, group=group, sync_module_states=True)
    trial = world.trial(recipe, reference=source)

    assert_starts_as(trial, source())
    trial.train(2)


@clause(
    "sync.off_by_default",
    Level.OPTIONAL,
    needs=[Capability.NO_DEFAULT_SYNC, Capability.LOCAL_PARAMETERS],
    effect=Effect.INTERFACE,
)
@min_world_size(2)
@cases("units", single=(), nested=Nested.UNITS)
def test_off_by_default(fsdp_world: World, units: Sequence[str]) -> None:
    """Without `sync_module_states` nothing may be broadcast: each rank must keep its own buffers,
    and must cut its shards from its own parameters."""
    world = fsdp_world
    own = own_model(world)
    values = torch.cat([weight.detach().flatten() for weight in own().parameters()])

    with record_collectives() as wire:
        trial = world.trial(world.recipe(own, units))

    sent = [str(each) for each in wire if each.op in ("broadcast", "scatter")]
    assert not sent, f"wrapping issued {sent}"
    assert_same_tensors(trial.probe.buffers(), dict(own().named_buffers()), "this rank's buffers")
    for name, shard in copies(shards(trial.sharded, ["", *units])).items():
        foreign = int((~torch.isin(shard, values) & (shard != 0)).sum())
        assert not foreign, f"{name} has {foreign} elements that are not this rank's own"
    # The model that trains is pieced together from all the ranks' shards.
    state = trial.sharded.full_state()
    trial.expect({name: state[name] for name in trial.reference.masters})
    trial.train(2)
