"""Set-ups and checks that the state clauses share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from fsdp_conformance.harness import (
    Capability,
    Pass,
    Precision,
    Sharded,
    Trial,
    World,
    adam,
    assert_same_tensors,
    default_loss,
    is_mismatch,
    momentum,
    precondition,
)
from fsdp_conformance.models.stateful import Counted
from fsdp_conformance.suites._cases import cases
from fsdp_conformance.suites._checks import CPU, copies
from fsdp_conformance.suites._stepping import same_optimizer_state

Factory = Callable[[], nn.Module]

UNITS = Counted.UNITS
PRECISIONS = {"fp32": None, "fp16": Precision(param=torch.float16)}
OPTIMIZERS = {"adam": adam, "momentum": momentum}

each_rewrapping = cases(
    "wrappings",
    to_root=(UNITS, ()),
    from_root=((), UNITS),
    block_to_subblock=(("inner",), ("inner", "inner.core")),
    subblock_to_sibling=(("inner", "inner.core"), ("stem", "inner.entry")),
)


@dataclass(frozen=True)
class Checkpoint:
    """One way to write a model with its optimizer into a folder, and to read them back."""

    needs: tuple[Capability, ...]
    save: Callable[[Sharded, Path], None]
    load: Callable[[Sharded, Path], None]


def _own_file(folder: Path) -> Path:
    return folder / f"rank{torch.distributed.get_rank()}.pt"


def _save_whole(sharded: Sharded, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    torch.save([sharded.state_dict(), sharded.optimizer_state()], _own_file(folder))


def _load_whole(sharded: Sharded, folder: Path) -> None:
    model, optimizer = torch.load(_own_file(folder), map_location=CPU, weights_only=True)
    sharded.load_state_dict(model)
    sharded.load_optimizer_state(optimizer)


WHOLE = Checkpoint(
    (Capability.STATE_DICT, Capability.LOAD_STATE_DICT, Capability.OPTIMIZER_STATE),
    _save_whole,
    _load_whole,
)
SHARDED = Checkpoint(
    (Capability.SHARDED_CHECKPOINT,),
    lambda sharded, folder: sharded.save_shards(folder, optimizer=True),
    lambda sharded, folder: sharded.load_shards(folder, optimizer=True),
)
each_checkpoint = cases("checkpoint", whole=WHOLE, sharded=SHARDED)


@contextmanager
def as_the_world(group: ProcessGroup) -> Iterator[None]:
    """Make `group` torch's default. It must be the first ranks, which keep their numbers."""
    members = torch.distributed.GroupMember
    whole, members.WORLD = members.WORLD, group
    try:
        yield
    finally:
        members.WORLD = whole


def advance(trial: Trial) -> Pass:
    """One step, of which the outputs are compared. The caller compares the state."""
    __tracebackhide__ = True
    forward = trial.forward()
    trial.backward(forward)
    trial.step()
    trial.zero_grad()
    return forward


def trained(
    world: World, model: Factory = Counted, units: Sequence[str] = UNITS, **more: Any
) -> Trial:
    """A trial after two steps, so that weights, moments and the counter have all moved."""
    trial = world.trial(world.recipe(model, units, **more))
    for _ in range(2):
        advance(trial)
    trial.check_state()
    return trial


def reseeded(world: World, model: Factory = Counted) -> Factory:
    """`model` with other values in every saved tensor. Unsaved buffers, which no checkpoint could
    bring back, stay as they are."""

    def build() -> nn.Module:
        other, plain = world.seeded(model, offset=1)().state_dict(), world.seeded(model)()
        same = [name for name, each in plain.state_dict().items() if torch.equal(each, other[name])]
        precondition(not same, f"another seed gives other values, and {same} are the same")
        plain.load_state_dict(other)
        return plain

    return build


def stranger(
    world: World, model: Factory = Counted, units: Sequence[str] = UNITS, **more: Any
) -> Sharded:
    """A differently seeded sharded model that has never run."""
    return world.shard(world.recipe(reseeded(world, model), units, **more))


def take_step(trial: Trial, sharded: Sharded, inputs: Sequence[Tensor]) -> None:
    """One step as `trial` would take it, but of another model, and compared with nothing."""
    output = sharded.forward(*(each.detach() for each in inputs))
    sharded.backward(default_loss(output) * trial.loss_factor)
    sharded.step()
    sharded.zero_grad()


def spare_batch(trial: Trial) -> list[Tensor]:
    """A batch as the library takes it, which the reference does not see."""
    precision = trial.recipe.options.precision or Precision()
    return [each.detach().to(trial.recipe.device, precision.param) for each in trial.batch()]


def assert_identical(actual: Mapping[str, Any], expected: Mapping[str, Tensor], what: str) -> None:
    """The same names, values and dtypes, in ordinary tensors."""
    __tracebackhide__ = True
    for name, value in actual.items():
        if type(value) not in (Tensor, nn.Parameter):
            raise AssertionError(f"{what}: {name} is a {type(value).__name__}, not a plain tensor")
    assert_same_tensors(actual, expected, what)
    for name, value in expected.items():
        if actual[name].dtype != value.dtype:
            raise AssertionError(f"{what}: {name} is {actual[name].dtype}, not {value.dtype}")


def moments(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Copies of every tensor and number that an optimizer's state dict has for its parameters."""
    return copies(
        {
            f"{key} of {name}": torch.as_tensor(value)
            for name, entries in state["state"].items()
            for key, value in entries.items()
            if value is not None
        }
    )


def plain_optimizer_states(trial: Trial) -> list[dict[str, Any]]:
    """The state dicts of the reference's and the baseline's optimizers, with names for indices."""
    states = []
    for side in (trial.reference, trial.baseline):
        assert side.optimizer is not None
        names: dict[Tensor, str] = {weight: name for name, weight in side.masters.items()}
        state = {names[weight]: entries for weight, entries in side.optimizer.state.items()}
        groups = [
            group | {"params": [names[weight] for weight in group["params"]]}
            for group in side.optimizer.param_groups
        ]
        states.append({"state": state, "param_groups": groups})
    return states


def assert_optimizer_state(trial: Trial, actual: Mapping[str, Any]) -> None:
    """`actual` has the reference optimizer's entries, settings and names, in any order."""
    __tracebackhide__ = True
    plain = plain_optimizer_states(trial)
    found, reference, baseline = (moments(each) for each in (actual, *plain))
    precondition(bool(reference), "the optimizer has state")
    trial.check([found, reference, baseline], "optimizer state")
    for name, value in baseline.items():
        if value.dim() and found[name].dtype != value.dtype:
            raise AssertionError(f"{name} is {found[name].dtype}, not {value.dtype}")
    got, expected = (
        [{**group, "params": sorted(group["params"])} for group in each["param_groups"]]
        for each in (actual, plain[0])
    )
    if got != expected:
        raise AssertionError(f"the optimizer's groups must be {expected}, but are {got}")


def assert_resumes(world: World, trial: Trial, resumed: Sharded, *, exactly: bool = True) -> None:
    """Collective: `resumed` holds just what the trial's model holds, and goes on as the reference
    does. With `exactly` it also stays equal, bit for bit, to the model that never stopped."""
    __tracebackhide__ = True
    original, trial.sharded = trial.sharded, resumed
    assert_identical(resumed.full_state(), original.full_state(), "wrong state after loading")
    # Gathering the optimizer's state is a clause of its own, so it is done only where in doubt.
    restored = exactly and all(world.gather(same_optimizer_state(resumed, original)))
    has_state = plain_optimizer_states(trial)[0]["state"]
    if has_state and not restored and world.supports(Capability.OPTIMIZER_STATE):
        loaded, saved = (moments(each.optimizer_state()) for each in (resumed, original))
        assert_same_tensors(loaded, saved, "wrong optimizer state after loading")
        restored = True
    forward = advance(trial)
    with nullcontext() if restored else blaming_the_optimizer():
        if exactly:
            take_step(trial, original, forward.inputs[0][0])
        forward = advance(trial)
        if exactly:
            take_step(trial, original, forward.inputs[0][0])
        state = trial.check_state()
    if exactly:
        assert_identical(state, original.full_state(), "resuming differs from never stopping")


def resume(
    world: World, checkpoint: Checkpoint, folder: Path, model: Factory = Counted, **more: Any
) -> None:
    """Collective: train, save, load into a model that has never run, and go on in both."""
    __tracebackhide__ = True
    world.require(*checkpoint.needs)
    trial = trained(world, model, **more)
    checkpoint.save(trial.sharded, folder)
    resumed = stranger(world, model, **more)
    checkpoint.load(resumed, folder)
    assert_resumes(world, trial, resumed)


def assert_goes_on(trial: Trial) -> None:
    """Collective: two steps, after a load that has brought back the weights exactly."""
    __tracebackhide__ = True
    trial.backward(trial.forward())
    trial.finish_step()
    with blaming_the_optimizer():
        trial.train(1)


@contextmanager
def blaming_the_optimizer() -> Iterator[None]:
    """For what follows the first step after a load, where all was right before that step."""
    __tracebackhide__ = True
    try:
        yield
    except AssertionError as error:
        first, *rest = str(error).split("\n")
        if is_mismatch(error):
            cause = "the weights were restored, so the optimizer's state was lost in loading"
            error.args = ("\n".join([f"{first}; {cause}", *rest]),)
        raise


@dataclass(frozen=True)
class Progress:
    """Where a trial stands: the library's full state, and the reference's optimizer state."""

    model: Mapping[str, Tensor]
    optimizer: dict[str, Any]


def progress_on_rank0(world: World, trial: Trial) -> Progress:
    """Collective, over the whole world."""
    __tracebackhide__ = True
    assert trial.reference.optimizer is not None
    mine = (dict(trial.check_state()), trial.reference.optimizer.state_dict())
    return Progress(*world.gather(mine)[0])


def assert_loaded(trial: Trial, progress: Progress) -> None:
    """Collective: the model is exactly that of `progress`, from which the reference now goes on."""
    __tracebackhide__ = True
    assert_identical(trial.sharded.full_state(), progress.model, "wrong state after loading")
    trial.expect(progress.model)
    for side in (trial.reference, trial.baseline):
        assert side.optimizer is not None
        side.optimizer.load_state_dict(copy.deepcopy(progress.optimizer))
