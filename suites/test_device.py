"""device: where a wrapped module ends up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import pytest
import torch
from torch import nn

from fsdp_conformance.harness import (
    Capability,
    Level,
    ModelProbe,
    Sharded,
    Situation,
    World,
    clause,
    min_world_size,
)
from fsdp_conformance.models import Bundled, Nested, Parameterless
from fsdp_conformance.suites._cases import Arguments, cases, each_option, when
from fsdp_conformance.suites._checks import CPU, assert_device, shards
from fsdp_conformance.suites._units import wrap_all

WRAP = Capability.WRAP
BY_ID = [WRAP, Capability.DEVICE_ID]
LOCAL = Capability.LOCAL_PARAMETERS

Spelling = Callable[[torch.device], int | torch.device]
each_spelling = cases("spell", index=lambda device: device.index, device=lambda device: device)
each_start = cases("on_device", from_cpu=False, already_there=True)
each_nesting = cases("units", single=(), nested=Nested.UNITS)


def warns_as_declared(world: World, situation: Situation) -> AbstractContextManager[object]:
    return world.warns(situation) if situation in world.adapter.wording else nullcontext()


def assert_placed(
    sharded: Sharded, probe: ModelProbe, units: Sequence[str], device: torch.device
) -> None:
    __tracebackhide__ = True
    assert_device(shards(sharded, ["", *units]), device, "the shards")
    assert_device(probe.buffers(), device, "the buffers")


@clause("device.id_moves_module", Level.OPTIONAL, needs=[*BY_ID, LOCAL])
@each_nesting
@each_start
@each_spelling
def test_id_moves_module(
    fsdp_world: World, spell: Spelling, on_device: bool, units: Sequence[str]
) -> None:
    """`device_id`, as an index or a device, must move a CPU module's parameters and buffers there
    at once, unchanged and without a warning. A module that is already there must be accepted."""
    world = fsdp_world

    def by_hand(model: nn.Module) -> nn.Module:
        model.to(world.device if on_device else CPU)
        return wrap_all(world, model, units, device_id=spell(world.device))

    with world.never_warns(Situation.DEVICE_WITHOUT_INDEX, Situation.MODULE_ON_CPU):
        trial = world.trial(world.recipe(Nested, units), by_hand=by_hand)

    assert_placed(trial.sharded, trial.probe, units, world.device)
    trial.check_state()
    trial.train(2)


@clause("device.id_beats_current", Level.OPTIONAL, needs=[*BY_ID, LOCAL])
@min_world_size(2)
@each_spelling
def test_id_beats_current(fsdp_world: World, spell: Spelling) -> None:
    """A CPU module must go to the device that `device_id` names even if another is current.

    The model is not run there, since a process group may be bound to the rank's own device.
    """
    world = fsdp_world
    recipe, other = world.recipe(Nested, Nested.UNITS), world.other_device()
    model = recipe.model()
    probe = ModelProbe(model)

    root = wrap_all(world, model, Nested.UNITS, device_id=spell(other))

    assert_placed(world.manage(root, recipe), probe, Nested.UNITS, other)


@clause("device.id_with_options", Level.OPTIONAL, needs=[*BY_ID, LOCAL])
@each_option
def test_id_with_options(fsdp_world: World, options: Arguments) -> None:
    """With `device_id`, forward must compute on that device. Shards must rest there too, or on the
    CPU under CPU offload, before training and after it."""
    world = fsdp_world
    trial = world.trial(
        world.recipe(Nested, Nested.UNITS, **options),
        by_hand=lambda m: wrap_all(world, m, Nested.UNITS, device_id=world.device, **options),
        watch=True,
    )
    home = CPU if options.get("cpu_offload") else world.device

    for _ in range(2):
        assert_device(shards(trial.sharded, ["", *Nested.UNITS]), home, "the shards")
        assert_device(trial.probe.buffers(), world.device, "the buffers")
        trial.train(1)
        assert_device(trial.probe.used_parameters(), world.device, "the parameters in forward")


@clause("device.id_without_index", Level.OPTIONAL, needs=[*BY_ID, LOCAL])
@each_nesting
@each_start
def test_id_without_index(fsdp_world: World, on_device: bool, units: Sequence[str]) -> None:
    """A `device_id` without an index must mean the current device. If the adapter words a warning
    about that, the library must give it."""
    world = fsdp_world

    def by_hand(model: nn.Module) -> nn.Module:
        model.to(world.device if on_device else CPU)
        return wrap_all(world, model, units, device_id=torch.device(world.device.type))

    with warns_as_declared(world, Situation.DEVICE_WITHOUT_INDEX):
        trial = world.trial(world.recipe(Nested, units), by_hand=by_hand)

    assert_placed(trial.sharded, trial.probe, units, world.device)
    trial.check_state()
    trial.train(2)


@clause(
    "device.stays_on_cpu",
    Level.OPTIONAL,
    needs=[WRAP, Capability.CPU_INIT, LOCAL],
    uses=when(Capability.MOVES_INPUTS, inputs=CPU),
)
@each_nesting
@cases("inputs", device_inputs=None, cpu_inputs=CPU)
def test_stays_on_cpu(fsdp_world: World, inputs: torch.device | None, units: Sequence[str]) -> None:
    """Without `device_id` a CPU module must stay on the CPU, with the warning that the adapter
    words, if any. Once its owner has moved it, it must train."""
    world = fsdp_world
    world.require(*([Capability.MOVES_INPUTS] if inputs else []))
    recipe = world.recipe(Nested, units)

    def by_hand(model: nn.Module) -> nn.Module:
        probe = ModelProbe(model)
        with warns_as_declared(world, Situation.MODULE_ON_CPU):
            root = wrap_all(world, model, units)
        assert_placed(world.manage(root, recipe), probe, units, CPU)
        return root.to(world.device)

    trial = world.trial(recipe, by_hand=by_hand)
    trial.feed = lambda tensor: tensor.to(inputs or world.device)

    assert_placed(trial.sharded, trial.probe, units, world.device)
    trial.check_state()
    trial.train(2)


@clause("device.moves_inputs", Level.OPTIONAL, needs=[Capability.MOVES_INPUTS])
@cases("keywords", positional=False, keyword=True)
def test_moves_inputs(fsdp_world: World, keywords: bool) -> None:
    """CPU inputs must be moved to the rank's device, also inside lists, dicts and keyword
    arguments, and their gradients must find their way back."""
    trial = fsdp_world.trial(fsdp_world.recipe(Bundled, Bundled.UNITS), watch=True)
    trial.feed = lambda tensor: tensor.cpu()

    for _ in range(2):
        x, more = trial.batch()
        trial.backward(trial.forward(x=x, more=more) if keywords else trial.forward(x, more))
        seen = {f"input {i}": each for i, each in enumerate(trial.probe.forwards[""].inputs)}
        assert_device(seen, fsdp_world.device, "the inputs in forward")
        trial.finish_step()
    trial.check_state()


@clause(
    "device.without_parameters",
    Level.OPTIONAL,
    needs=[WRAP],
    uses=when(Capability.DEVICE_ID, start="device-id"),
)
@pytest.mark.parametrize("start", ["cpu", "device", "device-id"])
def test_without_parameters(fsdp_world: World, start: str) -> None:
    """A module without parameters must be accepted on the CPU, on the device and with `device_id`,
    which must move its buffers. It must then compute as the plain module does."""
    world = fsdp_world

    def by_hand(model: nn.Module) -> nn.Module:
        model.to(world.device if start == "device" else CPU)
        root = world.wrap(model, device_id=world.device if start == "device-id" else None)
        return root.to(world.device) if start == "cpu" else root

    trial = world.trial(world.recipe(Parameterless), by_hand=by_hand)

    assert_device(trial.probe.buffers(), world.device, "the buffers")
    for _ in range(2):
        trial.backward(trial.forward())
    trial.check_state()


@clause("device.conflict_refused", Level.OPTIONAL, needs=BY_ID)
@min_world_size(2)
@cases("culprit", first_rank=0, last_rank=-1)
@each_spelling
@pytest.mark.parametrize("conflict", ["no-parameters", "module-elsewhere", "id-elsewhere"])
def test_conflict_refused(fsdp_world: World, conflict: str, spell: Spelling, culprit: int) -> None:
    """A `device_id` must be refused if it contradicts the accelerator that the module is on or,
    for a module without parameters, the current one. Ranks where it does not must accept it."""
    world = fsdp_world
    guilty = world.rank == culprit % world.size
    other = world.other_device()
    wrong = other if guilty else world.device
    module: nn.Module
    if conflict == "no-parameters":
        module, device_id = Parameterless(), wrong
    elif conflict == "module-elsewhere":
        module, device_id = world.seeded(Nested)().to(wrong), world.device
    else:
        module, device_id = world.seeded(Nested)().to(world.device), wrong

    with world.refuses(Situation.DEVICE_CONFLICT) if guilty else nullcontext():
        world.manage(world.wrap(module, device_id=spell(device_id)), world.recipe(lambda: module))

    world.trial(world.recipe(Nested, Nested.UNITS)).train(1)
