"""call: other ways into a model than its root's forward."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Pass,
    Profile,
    Situation,
    Trial,
    World,
    clause,
)
from fsdp_conformance.models.decoder import Decoder, decode
from fsdp_conformance.models.scripted import Caller, Script, chain
from fsdp_conformance.suites._cases import Arguments, cases, each_casting, each_storage, total, when
from fsdp_conformance.suites._training import end_step, step_by, train_by


def generate_between_steps(trial: Trial, generate: Script) -> None:
    __tracebackhide__ = True
    for _ in range(2):
        trial.set_mode(False)
        generate()
        trial.set_mode(True)
        step_by(trial, trial.forward)
    trial.check_state()


@clause("call.generation", Level.OPTIONAL, since="0.2.1")
@each_storage
def test_generation(fsdp_world: World, options: Arguments) -> None:
    """A decoder that is called for one word at a time, with a cache of keys and values, must give
    the plain model's logits before and between steps, and must train on."""
    trial = fsdp_world.trial(fsdp_world.recipe(Decoder, Decoder.UNITS, **options))
    generate_between_steps(trial, lambda: trial.call(decode))


@clause("call.generation_method", Level.OPTIONAL, needs=[Capability.FORWARD_METHODS], since="0.2.1")
@each_storage
def test_generation_method(fsdp_world: World, options: Arguments) -> None:
    """A method that is registered as a forward must be able to call its own module, as `generate`
    does."""
    recipe = fsdp_world.recipe(Decoder, Decoder.UNITS, methods=("generate",), **options)
    trial = fsdp_world.trial(recipe)
    generate_between_steps(trial, lambda: trial.call_method("generate"))


@clause(
    "call.generation_in_summon",
    Level.RECOMMENDED,
    needs=[Capability.SUMMON, Capability.SUMMON_NON_RECURSIVE],
    since="0.2.1",
)
def test_generation_in_summon(fsdp_world: World) -> None:
    """While the root alone is summoned, a method of the plain model should be able to call it and
    its units without gradients, once the root has run."""
    trial = fsdp_world.trial(fsdp_world.recipe(Decoder, Decoder.UNITS))
    models: list[Any] = [trial.model, trial.reference.model, trial.baseline.model]
    trial.train(1)

    def generate() -> None:
        with fsdp_world.summon(trial.sharded, recurse=False):
            trial.call_each([model.generate for model in models])

    generate_between_steps(trial, generate)


@clause("call.methods", Level.OPTIONAL, needs=[Capability.FORWARD_METHODS], since="0.2.1")
@each_storage
def test_methods(fsdp_world: World, options: Arguments) -> None:
    """Training through a method that is registered as a forward, of the root or of an inner unit,
    must be right, also in turn with `forward`."""

    def root(module: Any, x: Tensor) -> Any:
        return module.b(module.a.again(module.layer(x)))

    def build() -> Caller:
        model = Caller(root)
        vars(model.a)["again"] = model.a.layer
        return model

    recipe = fsdp_world.recipe(build, Caller.UNITS, methods=("encode", "a.again"), **options)
    trial = fsdp_world.trial(recipe)

    for forward in (partial(trial.call_method, "encode"), trial.forward) * 2:
        step_by(trial, forward)
    trial.check_state()


@clause("call.outside_unit", Level.RECOMMENDED, profile=Profile.IRREGULAR, since="0.2.1")
@cases("calls", never=False, before=True)
def test_outside_unit(fsdp_world: World, calls: bool) -> None:
    """When a parent reads a parameter of a unit, after calling it or without ever doing so, that
    should give the whole parameter and its gradient, or be refused."""

    def root(module: Any, x: Tensor) -> Any:
        y = module.a(module.layer(x))
        return (module.b(y) if calls else y) + module.b.weight.sum()

    with fsdp_world.may_refuse(Situation.OUTSIDE_UNIT):
        fsdp_world.trial(fsdp_world.recipe(lambda: Caller(root), Caller.UNITS)).train(2)


def _b(model: Any) -> Any:
    """A wrapper need not pass attributes on for this, which `module.members` asks."""
    return next(each for path, each in model.named_modules() if path.split(".")[-1] == "b")


def in_pieces(trial: Trial) -> Pass:
    """The root, and then its unit `b` on each row of the result, as a loss in chunks does."""

    def call(model: Any, x: Tensor) -> Tensor:
        return torch.cat([_b(model)(row) for row in model(x).split(1)])

    return trial.call_each([partial(call, model) for model in _roots(trial)])


def _roots(trial: Trial) -> Sequence[Any]:
    return [trial.sharded.root_module(), trial.reference.model, trial.baseline.model]


def without_b(module: Any, x: Tensor) -> Any:
    return module.a(module.layer(x))


@clause("call.inner_unit", Level.RECOMMENDED, needs=[Capability.ROOT_MODULE], since="0.2.1")
@each_casting
@cases("when", after_root="after", before_root="before", at_the_start="first")
def test_inner_unit(fsdp_world: World, when: str, options: Arguments) -> None:
    """An inner unit that is called from outside the root, after it as a head is or before it as an
    embedding is, should train correctly, or be refused."""
    world = fsdp_world
    trial = world.trial(world.recipe(lambda: Caller(without_b), Caller.UNITS, **options))

    def before_root() -> Pass:
        return trial.call_each([lambda x, m=model: m(_b(m)(x)) for model in _roots(trial)])

    with world.may_refuse(Situation.INNER_UNIT_CALLED):
        if when == "before":
            step_by(trial, partial(in_pieces, trial))
        train_by(trial, partial(in_pieces, trial) if when == "after" else before_root)


def _with_b_again(module: Any, x: Tensor) -> Any:
    return module.b(y := module.a(module.layer(x))) + module.b(y.sin())


def _with_b_aside(module: Any, x: Tensor) -> Any:
    y = module.b(module.a(x := module.layer(x)))
    return y, module.b(x.sin())


def _with_b_dropped(module: Any, x: Tensor) -> Any:
    module.b(y := module.a(module.layer(x)))
    return y


@clause(
    "wrap.joined_units",
    Level.OPTIONAL,
    needs=[Capability.JOINED_UNITS],
    effect=Effect.WRONG_RESULT,
    since="0.2.1",
)
@each_casting
@cases(
    "root",
    in_order=chain,
    reversed=Caller.encode,
    one=without_b,
    again=_with_b_again,
    aside=_with_b_aside,
    dropped=_with_b_dropped,
    recomputed=lambda module, x: checkpoint(chain, module, x, use_reentrant=False),
)
def test_joined_units(fsdp_world: World, root: Script, options: Arguments) -> None:
    """Modules that are joined into one unit, with a weight that is tied between them, must train
    correctly: in either order, under a checkpoint, and where forward leaves one out, calls it twice
    or drops its result."""

    def build() -> Caller:
        model = Caller(root)
        model.b.weight = model.a.weight
        return model

    trial = fsdp_world.trial(fsdp_world.recipe(build, Caller.UNITS, joined=Caller.UNITS, **options))
    train_by(trial, trial.forward)


@clause(
    "call.loss_in_pieces",
    Level.RECOMMENDED,
    needs=[Capability.ROOT_MODULE],
    uses=when(Capability.JOINED_UNITS, joined=Caller.UNITS),
    since="0.2.1",
)
@each_casting
@cases("joined", apart=(), joined=Caller.UNITS)
def test_loss_in_pieces(fsdp_world: World, joined: tuple[str, ...], options: Arguments) -> None:
    """A head that the root's forward leaves out should be able to run a forward and a backward on
    each piece of the root's result, before the root's own backward, as a loss in chunks does. It
    may be joined into one unit with the module before it."""
    world = fsdp_world
    recipe = world.recipe(lambda: Caller(without_b), Caller.UNITS, joined=joined, **options)
    trial = world.trial(recipe)
    root: Any = trial.sharded.root_module()

    def forward() -> Pass:
        done = trial.forward()
        hidden, *plain = done.outputs
        pieces = [row.detach().requires_grad_() for row in hidden]
        for piece in pieces:
            (total(_b(root)(piece)) * trial.loss_factor).backward()
        grads = torch.stack([piece.grad for piece in pieces]) / trial.loss_factor
        heads = [model.b(each) for model, each in zip(_roots(trial)[1:], plain, strict=True)]
        return Pass(done.inputs, [hidden * grads, *heads])

    for _ in range(2):
        trial.backward(forward(), loss=total)
        end_step(trial)
    trial.check_state()
