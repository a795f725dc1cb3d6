"""module: what users do to a module once it is sharded."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Situation,
    Strategy,
    Trial,
    World,
    assert_same_tensors,
    clause,
    momentum,
)
from fsdp_conformance.models import Dense, Nested
from fsdp_conformance.models.dense import Stage
from fsdp_conformance.models.flows import Modal
from fsdp_conformance.models.gains import TwoGains
from fsdp_conformance.suites._cases import LOW, ROOT, Arguments, cases, each_storage, total
from fsdp_conformance.suites._checks import assert_dtype, copies
from fsdp_conformance.suites._training import (
    end_step,
    evaluate,
    halve_in_place,
    halve_weights,
    modules_of,
    step_by,
    train_by,
)

Change = Callable[[Any], object]

each_moment = cases("steps", fresh=0, trained=1)


def started(world: World, steps: int, **options: Any) -> Trial:
    trial = world.trial(world.recipe(Nested, Nested.UNITS, optimizer=momentum, **options))
    if steps:
        train_by(trial, trial.forward, steps)
    return trial


@clause(
    "module.conversion",
    Level.OPTIONAL,
    needs=ROOT,
    uses=[Capability.LOW_PRECISION_MASTERS],
    since="0.2.1",
)
@each_moment
@cases("dtypes", up=(torch.bfloat16, torch.float32), down=(torch.float32, torch.bfloat16))
def test_conversion(fsdp_world: World, dtypes: tuple[torch.dtype, torch.dtype], steps: int) -> None:
    """A sharded model that is given another dtype, as by `float()`, must compute, be stepped and be
    saved in that dtype from then on, or the conversion must be refused."""
    world, (old, new) = fsdp_world, dtypes
    world.require(Capability.LOW_PRECISION_MASTERS)
    sharded = world.shard(world.recipe(lambda: TwoGains().to(old), ["b"]))
    ones = torch.ones(5, device=world.device)

    def step(x: Tensor) -> Tensor:
        output: Tensor = sharded.forward(x)
        sharded.backward(total(output))
        sharded.step()
        sharded.zero_grad()
        return output.detach() / 2

    for _ in range(steps):
        step(0 * ones.to(old))
    with world.may_refuse(Situation.CONVERSION):
        sharded.root_module().to(new)
        # A step that only the wider dtype can take.
        rate = 2**-10 if new == torch.float32 else 2**-3
        step(rate * ones.to(new))
        found = {"output": step(ones.to(new))}
        moved = rate / 4 * (world.size if world.adapter.gradient_reduction == "sum" else 1)
        assert_same_tensors(found, {"output": ones - moved}, "wrong step after the conversion")
        assert_dtype(found | sharded.full_state(), new, "after the conversion, all tensors")


def _there_and_back(root: nn.Module, device: torch.device) -> None:
    root.cpu()
    root.to(device)


def _backward(trial: Trial) -> None:
    trial.backward(trial.forward())


@clause("module.moves", Level.RECOMMENDED, needs=ROOT, effect=Effect.LOST_STATE, since="0.2.1")
@each_storage
@cases("moment", between_steps=None, with_gradients=_backward, after_evaluation=evaluate)
@cases("move", to_device=nn.Module.to, and_back=_there_and_back)
def test_moves(fsdp_world: World, move: Any, moment: Change | None, options: Arguments) -> None:
    """A sharded model that is moved to its device, or to the CPU and back to make room for a while,
    should keep its weights and gradients and train on, or the move should be refused."""
    world = fsdp_world
    world.require_accelerator("moving a model")
    trial = world.trial(world.recipe(Nested, Nested.UNITS, **options))
    step_by(trial, trial.forward)
    if moment:
        moment(trial)

    try:
        move(trial.sharded.root_module(), world.device)
    except Exception as raised:
        if world.is_refusal(Situation.CONVERSION, raised):
            return
        raise

    if moment is _backward:
        trial.check_state()
        end_step(trial)
    train_by(trial, trial.forward)


def _through_data(root: nn.Module) -> None:
    for weight in root.parameters():
        weight.data.mul_(0.5)


@torch.no_grad()
def _halve_own(module: nn.Module) -> None:
    """As an initialiser does, it goes by the module's class."""
    if isinstance(module, Dense):
        module.weight.mul_(0.5)
        module.bias.mul_(0.5)
    elif isinstance(module, Nested | Stage):
        module.gate.mul_(0.5)


def _new_data(root: nn.Module) -> None:
    for weight in root.parameters():
        weight.data = weight.data * 0.5


def assert_halved(trial: Trial, edit: Change) -> None:
    __tracebackhide__ = True
    halve_weights(trial, edit)
    train_by(trial, trial.forward)


@clause("module.edits", Level.OPTIONAL, needs=ROOT, effect=Effect.LOST_STATE, since="0.2.1")
@cases(
    "options",
    plain={},
    bf16={"precision": LOW},
    offload={"cpu_offload": True},
    no_shard_offload={"strategy": Strategy.NONE, "cpu_offload": True},
)
@each_moment
@cases("edit", in_place=halve_in_place, data=_through_data)
def test_edits(fsdp_world: World, edit: Change, steps: int, options: Arguments) -> None:
    """An elementwise change of the parameters at rest, made in place or through `data`, must be
    what the next forward and step go on from."""
    assert_halved(started(fsdp_world, steps, **options), edit)


@clause("module.apply", Level.RECOMMENDED, needs=ROOT, effect=Effect.LOST_STATE, since="0.2.1")
@each_storage
@each_moment
def test_apply(fsdp_world: World, steps: int, options: Arguments) -> None:
    """A function that is given to `apply`, such as an initialiser, should be able to change each
    module's parameters element by element."""
    assert_halved(started(fsdp_world, steps, **options), lambda root: root.apply(_halve_own))


def _assigned(root: nn.Module) -> None:
    state = root.state_dict()
    weights = ("weight", "bias", "gate")
    halved = {name: each / 2 if name.endswith(weights) else each for name, each in state.items()}
    root.load_state_dict(halved, assign=True)


@clause(
    "module.replaced_parameters",
    Level.RECOMMENDED,
    needs=[*ROOT, Capability.LATE_OPTIMIZER],
    since="0.2.1",
)
@each_moment
@cases("edit", data=_new_data, assign=_assigned)
def test_replaced_parameters(fsdp_world: World, edit: Change, steps: int) -> None:
    """New tensors that take the parameters' place, through `data` or through `load_state_dict` with
    `assign`, should be what a new optimizer trains, or should be refused."""
    trial = started(fsdp_world, steps)

    def replace(root: nn.Module) -> None:
        edit(root)
        trial.rebuild_optimizer()

    with fsdp_world.may_refuse(Situation.CONVERSION):
        assert_halved(trial, replace)


@clause("module.copies", Level.RECOMMENDED, needs=ROOT, since="0.2.1")
@each_moment
def test_copies(fsdp_world: World, steps: int) -> None:
    """A deep copy, such as `AveragedModel` makes, should keep the weights that it was made from
    while the original trains on, or should be refused. Either way the original should train on."""
    world = fsdp_world
    trial = started(world, steps)
    twins: list[Any] = []

    with world.may_refuse(Situation.COPY):
        twins += map(copy.deepcopy, (trial.sharded.root_module(), trial.reference.model))
        twins.append(copy.deepcopy(trial.baseline.model))
    step_by(trial, trial.forward)

    if twins:
        with torch.no_grad():
            trial.call_each(twins)


@clause("module.members", Level.RECOMMENDED, needs=ROOT, effect=Effect.INTERFACE, since="0.2.1")
def test_members(fsdp_world: World) -> None:
    """The sharded model should still lead to its children, their attributes and their buffers, by
    name and by index. A part that is put into evaluation mode should stay so while the rest
    trains."""
    trial = fsdp_world.trial(fsdp_world.recipe(Modal, Modal.UNITS))
    root: Any = trial.sharded.root_module()
    plain: Any = trial.baseline.model

    assert root[1][1].inputs == plain[1][1].inputs, "a unit's attribute has another value"
    found, expected = (copies({"mean": m.get_submodule("1.1").mean}) for m in (root, plain))
    assert_same_tensors(found, expected, "a unit's buffer has other values")

    for part in (root[1], *(modules["1"] for modules in modules_of(trial)[1:])):
        part.eval()
    trial.train(2)
