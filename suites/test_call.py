"""call: arguments and results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.harness import Capability, Effect, Level, Profile, World, assert_close, clause
from fsdp_conformance.models.flows import Packing
from fsdp_conformance.models.scripted import Caller, Script
from fsdp_conformance.suites._calling import (
    CLASSES,
    CONTAINERS,
    MOVED,
    Feeding,
    each_feeding,
    train_packed,
)
from fsdp_conformance.suites._cases import HALF, Arguments, cases, each_casting, total
from fsdp_conformance.suites._training import end_step, train_by


@clause("call.containers", Level.OPTIONAL, effect=Effect.INTERFACE, since="0.2.1")
@each_feeding
@cases("packing", **CONTAINERS)
def test_containers(fsdp_world: World, packing: Packing, feeding: Feeding) -> None:
    """Named tuples, ordered dicts, values that are no floating-point tensors, a tensor that occurs
    twice and strided views must go into units and come out of them as they are, with their
    gradients, also where inputs are cast or moved."""
    train_packed(fsdp_world, packing, feeding)


@clause(
    "call.container_classes",
    Level.RECOMMENDED,
    profile=Profile.IRREGULAR,
    effect=Effect.INTERFACE,
    since="0.2.1",
)
@each_feeding
@cases("packing", **CLASSES)
def test_container_classes(fsdp_world: World, packing: Packing, feeding: Feeding) -> None:
    """Subclasses of dicts and tuples, frozen dataclasses and packed sequences should keep their
    classes too, and the tensors in them should be cast, moved and differentiated like any other."""
    train_packed(fsdp_world, packing, feeding)


@clause("call.no_arguments", Level.OPTIONAL, since="0.2.1")
@each_casting
def test_no_arguments(fsdp_world: World, options: Arguments) -> None:
    """The root and its units must be callable without any argument."""
    batch: list[Tensor] = []

    # On a constant input a step can fit the loss so well that the gradients are mostly rounding.
    def script(module: Any) -> Any:
        own = module.layer(batch[-1].to(module.weight.dtype))
        return own + module.a() + module.b() if isinstance(module, Caller) else own

    def call(model: Script, x: Tensor) -> Any:
        batch.append(x.detach())
        return model()

    trial = Feeding(precision=options.get("precision")).trial(fsdp_world, script, script)
    train_by(trial, lambda: trial.call(call))


def train_by_keywords(world: World, feeding: Feeding, first: str, *others: str) -> None:
    __tracebackhide__ = True

    def script(module: Any, /, **given: Tensor) -> Any:
        y = module.layer(given[first] - sum(given[name] for name in others) / (1 + len(others)))
        for unit in module.children():
            y = unit(**{first: y}, **dict.fromkeys(others, y.cos()))
        return y

    def call(model: Script, x: Tensor, more: Tensor) -> Any:
        return model(**{first: x}, **dict.fromkeys(others, more))

    trial = feeding.trial(world, script, script)
    train_by(trial, lambda: trial.call(call, *trial.batch(), *trial.batch()))


@clause("call.keywords", Level.OPTIONAL, since="0.2.1")
@each_feeding
def test_keywords(fsdp_world: World, feeding: Feeding) -> None:
    """The root and its units must be callable with keywords alone, also where inputs are cast or
    moved."""
    train_by_keywords(fsdp_world, feeding, "hidden", "mask")


@clause("call.keyword_names", Level.RECOMMENDED, profile=Profile.IRREGULAR, since="0.2.1")
@cases("names", usual=("module", "args", "kwargs", "input", "state"), of_casts=("dtype", "device"))
def test_keyword_names(fsdp_world: World, names: Sequence[str]) -> None:
    """A keyword should be free to have a name that the library's own functions use."""
    train_by_keywords(fsdp_world, Feeding(), *names)


def _returning(extra: Script, used: bool) -> tuple[Script, Script]:
    """Each module returns something beside its output, which its caller adds or drops."""

    def unit(module: Any, x: Tensor) -> Any:
        return extra(module, x, y := module.layer(x)), y

    def root(module: Any, x: Tensor) -> Any:
        alive: list[Tensor] = []  # Else chance decides whether a result has another's `id`.
        for each in (module.a, module.b):
            more, x = each(x)
            alive += more, x
            x = x + more / 2 if used else x
        return unit(module, x)

    return root, unit


def train_returning(world: World, extra: Script, used: bool, options: Arguments) -> None:
    __tracebackhide__ = True
    scripts = _returning(extra, used)
    trial = world.trial(world.recipe(lambda: Caller(*scripts), Caller.UNITS, **options))
    train_by(trial, lambda: trial.call(lambda model, x: model(x)[0 if used else 1 :]))


@clause("call.results", Level.OPTIONAL, since="0.2.1")
@each_casting
@cases(
    "extra",
    input=(lambda module, x, y: x, True),
    same=(lambda module, x, y: y, True),
    loss=(lambda module, x, y: y.square().mean(), True),
    detached=(lambda module, x, y: y.detach(), True),
    earlier=(lambda module, x, y: x.sin(), True),
    unused=(lambda module, x, y: module.layer(y), False),
)
def test_results(fsdp_world: World, extra: tuple[Script, bool], options: Arguments) -> None:
    """Beside its output, a unit must be able to return its input, that output again, a loss, a
    value without a gradient or without its parameters in it, or one that is never
    used."""
    train_returning(fsdp_world, *extra, options)


@clause("call.parameter_as_result", Level.RECOMMENDED, profile=Profile.IRREGULAR, since="0.2.1")
@cases("extra", itself=lambda module, *_: module.bias, view=lambda module, *_: module.weight[:3])
def test_parameter_as_result(fsdp_world: World, extra: Script) -> None:
    """A unit should be able to return one of its parameters or a view of one, as a table of
    positions does, or a layer that leaves its bias to its caller."""
    train_returning(fsdp_world, extra, True, {})


@clause("call.empty_batch", Level.OPTIONAL, since="0.2.1")
@each_casting
def test_empty_batch(fsdp_world: World, options: Arguments) -> None:
    """A rank whose batch has no rows must take part in the step, with gradients of zero."""
    world = fsdp_world
    trial = world.trial(world.recipe(Caller, Caller.UNITS, **options))

    for idle in (world.size - 1, 0):
        (x,) = trial.batch()
        trial.backward(trial.forward(x[:0] if world.rank == idle else x), loss=total)
        end_step(trial)
    trial.check_state()


def assert_written(
    world: World, feeding: Feeding, empty: Callable[[], Any], write: Script, owner: str
) -> None:
    """Each unit writes its output into one argument, which the root or its caller has made."""
    __tracebackhide__ = True

    def unit(module: Any, x: Tensor, notes: Any) -> Tensor:
        write(notes, y := module.layer(x))
        return torch.sin(y)

    def root(module: Any, x: Tensor, notes: Any = None) -> Any:
        if notes is not None:
            return module.b(module.a(unit(module, x, notes), empty()), empty())
        write(notes := empty(), x)
        return module.b(module.a(module.layer(x), notes), notes=notes), _entries(notes)

    def call(model: Script, x: Tensor) -> Any:
        if owner == "root":
            output, count = model(x)
        else:
            write(notes := empty(), x)
            output, count = model(x, notes), _entries(notes)
        expected = 3 if owner == "root" else 2
        what = f"the entries in the {owner}'s argument after the call"
        assert_close(torch.tensor(count), torch.tensor(expected), what)
        return output

    trial = feeding.trial(world, root, unit)
    train_by(trial, lambda: trial.call(call))


def _entries(notes: Any) -> int:
    return len(getattr(notes, "kept", notes))


each_owner = cases("owner", caller="caller", root="root")


@clause("call.caches", Level.OPTIONAL, since="0.2.1")
@each_feeding
@each_owner
def test_caches(fsdp_world: World, owner: str, feeding: Feeding) -> None:
    """An argument of a class of the user's own, such as a cache of keys and values, must reach a
    unit as the very same object, so that what the unit writes to it shows outside."""

    def empty() -> Any:
        return SimpleNamespace(kept=[])

    assert_written(fsdp_world, feeding, empty, lambda notes, y: notes.kept.append(y), owner)


@clause("call.mutable_arguments", Level.RECOMMENDED, profile=Profile.IRREGULAR, since="0.2.1")
@each_casting
@each_owner
@cases(
    "kind",
    counts=(dict, lambda notes, y: notes.update({len(notes): 1})),
    activations=(dict, lambda notes, y: notes.update({len(notes): y})),
    list=(list, lambda notes, y: notes.append(y.detach())),
)
def test_mutable_arguments(
    fsdp_world: World, kind: tuple[type, Script], owner: str, options: Arguments
) -> None:
    """What a unit writes to a dict or a list that it is given should show in its caller's."""
    assert_written(fsdp_world, Feeding(precision=options.get("precision")), *kind, owner)


@clause("call.batch_unchanged", Level.RECOMMENDED, since="0.2.4")
@cases(
    "feeding",
    cast=Feeding((Capability.MIXED_PRECISION, Capability.CASTS_INPUTS), HALF, Tensor.float),
    moved=MOVED,
)
def test_batch_unchanged(fsdp_world: World, feeding: Feeding) -> None:
    """Casting or moving the inputs should leave the caller's dicts and lists as they are, since a
    loss may take its targets from them."""

    def root(module: Any, batch: Any) -> Any:
        return module.b(module.a(module.layer(batch["x"] - batch["more"][0])))

    def call(model: Script, x: Tensor, other: Tensor) -> Any:
        batch: dict[str, Any] = {"x": x, "more": [other]}
        output = model(batch)
        for now, given in ((batch["x"], x), (batch["more"][0], other)):
            assert (now.dtype, now.device) == (given.dtype, given.device), (
                f"the caller's batch now holds {now.dtype} on {now.device.type}, "
                f"not {given.dtype} on {given.device.type}"
            )
        return output

    trial = feeding.trial(fsdp_world, root, lambda module, x: module.layer(x))
    trial.call(call, *trial.batch(), *trial.batch())


@clause("call.written_tensors", Level.OPTIONAL, since="0.2.1")
@each_casting
def test_written_tensors(fsdp_world: World, options: Arguments) -> None:
    """What a unit writes to a tensor that it is given, such as a cache of a fixed size, must show
    in its caller's, if that needed no cast or move and has no gradient."""

    def unit(module: Any, x: Tensor, slots: Tensor) -> Any:
        slots[0] = (y := module.layer(x)).detach()
        return y

    def root(module: Any, x: Tensor, slots: Tensor) -> Any:
        return module.b(module.a(unit(module, x, slots), slots[1:]), slots=slots[2:])

    def call(model: Script, x: Tensor) -> Any:
        slots = x.new_zeros(3, *x.shape)
        return model(x, slots), slots

    world = fsdp_world
    trial = world.trial(world.recipe(lambda: Caller(root, unit), Caller.UNITS, **options))
    train_by(trial, lambda: trial.call(call))
