"""module: the tensors, layers, hooks and randomness that modules hold."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Profile,
    Situation,
    World,
    assert_same_tensors,
    clause,
)
from fsdp_conformance.models import Dense, Nested, classes, holders
from fsdp_conformance.models.gains import TwoGains
from fsdp_conformance.models.layouts import Chain
from fsdp_conformance.models.scripted import Caller, Script, chain
from fsdp_conformance.suites._cases import Arguments, cases, each_casting, each_storage, total
from fsdp_conformance.suites._checks import require_ranks_differ
from fsdp_conformance.suites._saving import Factory
from fsdp_conformance.suites._training import evaluate, modules_of, train_by


def train_around(world: World, layer: Factory, **options: Any) -> None:
    __tracebackhide__ = True
    trial = world.trial(world.recipe(partial(holders.around, layer), holders.UNITS, **options))
    train_by(trial, trial.forward)
    evaluate(trial)


@clause("module.tensors", Level.OPTIONAL, profile=Profile.IRREGULAR, since="0.2.1")
@each_storage
@cases(
    "layer",
    containers=holders.containers,
    absent=holders.absent,
    buffers=holders.buffers,
    growing=holders.growing,
)
def test_tensors(fsdp_world: World, layer: Factory, options: Arguments) -> None:
    """A model must train and evaluate with lists and dicts of parameters, with members that are
    None, with buffers of any dtype, and with a buffer that each forward replaces."""
    train_around(fsdp_world, layer, **options)


@clause("module.unusual_parameters", Level.RECOMMENDED, profile=Profile.IRREGULAR, since="0.2.1")
@each_casting
@cases("layer", scalar=holders.scalar, empty=holders.empty, transposed=holders.transposed)
def test_unusual_parameters(fsdp_world: World, layer: Factory, options: Arguments) -> None:
    """A parameter without dimensions, without elements or in another memory layout should train
    like any other, or be refused."""
    with fsdp_world.may_refuse(Situation.UNUSUAL_PARAMETER):
        train_around(fsdp_world, layer, **options)


@clause(
    "module.integer_parameters",
    Level.RECOMMENDED,
    needs=[Capability.PARTLY_FROZEN],
    profile=Profile.FINE_TUNING,
    since="0.2.1",
)
@each_casting
def test_integer_parameters(fsdp_world: World, options: Arguments) -> None:
    """A frozen parameter that holds integers should keep them exactly, under mixed precision too,
    or be refused."""
    world = fsdp_world
    with world.may_refuse(Situation.UNUSUAL_PARAMETER), world.may_refuse(Situation.MIXED_DTYPES):
        train_around(world, holders.integer, **options)


@clause(
    "module.gradient_dtype",
    Level.RECOMMENDED,
    needs=[Capability.LOW_PRECISION_MASTERS],
    since="0.2.1",
)
def test_gradient_dtype(fsdp_world: World) -> None:
    """The gradients of a bf16 parameter whose `grad_dtype` is fp32 should add up in fp32, or the
    parameter should be refused."""
    world = fsdp_world
    ones = torch.ones(5, dtype=torch.bfloat16, device=world.device)
    ranks = 1 if world.adapter.gradient_reduction == "sum" else world.size

    def build() -> nn.Module:
        model = TwoGains().bfloat16()
        for weight in model.parameters():
            weight.grad_dtype = torch.float32
        return model

    with world.may_refuse(Situation.UNUSUAL_PARAMETER):
        sharded = world.shard(world.recipe(build, ["b"]))
        # One rank gives all, so that the reduction is exact. In bf16, 256 + 1 is 256.
        for grad in (256, 1, -256):
            sharded.backward(total(sharded.forward(ones * (0 if world.rank else grad * ranks))))
        sharded.step()
        found = {name: each.bfloat16() for name, each in sharded.full_state().items()}
        expected = dict.fromkeys(("a.w", "b.w"), 0.75 * ones)
        assert_same_tensors(found, expected, "wrong step on gradients that add up to 1")


@clause("module.layers", Level.OPTIONAL, profile=Profile.IRREGULAR, since="0.2.1")
@cases("options", plain={}, offload={"cpu_offload": True})
@cases(
    "layer",
    lstm=holders.recurrent,
    attention=holders.attention,
    convolution=holders.convolution,
    embedding=holders.embedding,
    weight_norm=holders.weight_norm,
    spectral_norm=holders.spectral_norm,
    pruned=holders.pruned,
)
def test_layers(fsdp_world: World, layer: Factory, options: Arguments) -> None:
    """torch's own layers must train and evaluate inside a unit, also those that keep a list of
    their weights, read a child's, or compute their weight from other tensors."""
    train_around(fsdp_world, layer, **options)


@clause("module.unit_classes", Level.RECOMMENDED, profile=Profile.IRREGULAR, since="0.2.1")
@cases(
    "unit",
    module_list=classes.Listed,
    module_dict=classes.Keyed,
    sliced=classes.sliced,
    typed=classes.Typed,
    layer_norm=partial(nn.LayerNorm, 5),
    batch_norm=partial(nn.BatchNorm1d, 5, eps=0.1),
    weight_norm=holders.weight_norm,
)
def test_unit_classes(fsdp_world: World, unit: Factory) -> None:
    """A module of any class that has a forward should be able to be a unit: a container, one with
    further bases, one of torch's own layers, or a parametrized one."""

    def build() -> nn.Module:
        return Chain(5, Dense(5, 5), unit(), Dense(5, 5), unit(), Dense(5, 3))

    trial = fsdp_world.trial(fsdp_world.recipe(build, ["1", "3"]))
    trial.train(2)
    evaluate(trial)


@clause("module.double", Level.RECOMMENDED, profile=Profile.IRREGULAR, since="0.2.1")
def test_double(fsdp_world: World) -> None:
    """A model in float64 should be gathered, reduced and stepped without passing through fp32."""
    world, fine = fsdp_world, 2.0**-30
    sharded = world.shard(world.recipe(lambda: TwoGains().double(), ["b"]))
    x = torch.full((5,), world.size * (1 + fine), dtype=torch.float64, device=world.device)
    ranks = world.size if world.adapter.gradient_reduction == "sum" else 1
    weight = 1 - 0.25 * ranks * x

    sharded.backward(sharded.forward(x).sum())
    sharded.step()

    found = {"output": sharded.forward(x.new_ones(5)) / 2, **sharded.full_state()}
    assert_same_tensors(found, dict.fromkeys(found, weight), "wrong values after a step in float64")


def _recomputed(module: Any, x: Tensor) -> Any:
    return checkpoint(
        module.b, checkpoint(module.a, module.layer(x), use_reentrant=False), use_reentrant=False
    )


@clause("module.randomness", Level.OPTIONAL, since="0.2.1")
@cases("options", plain={}, offload={"cpu_offload": True})
@cases("root", direct=chain, checkpointed=_recomputed)
def test_randomness(fsdp_world: World, root: Script, options: Arguments) -> None:
    """From the same seeds, dropout must draw the plain model's masks in every step, and other ones
    on a rank with another seed. So training must neither use nor rewind the generators of the
    device and the host, and a recomputed unit must draw what it drew before."""
    world = fsdp_world
    drawn: list[Tensor] = []

    def dropping(module: Any, x: Tensor) -> Any:
        """Draws on the device, and on the host as stochastic depth does."""
        mask, depth = functional.dropout(x.new_ones(x.shape)), torch.rand(())
        drawn.extend([mask, depth])
        return module.layer(x) * mask * float(depth)

    recipe = world.recipe(lambda: Caller(root, dropping), Caller.UNITS, **options)
    plain, sharded = recipe.model().to(world.device), world.shard(recipe)
    x = torch.ones(9, 5, device=world.device, requires_grad=True)

    def draws(forward: Script, finish: Callable[[Tensor], object]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for step in range(3):
            drawn.clear()
            finish(total(forward(x)))
            found |= {f"draw {number} of step {step}": each for number, each in enumerate(drawn)}
        return found

    def finish(loss: Tensor) -> None:
        sharded.backward(loss * 2**-6)
        sharded.step()
        sharded.zero_grad()

    expected = world.seeded(partial(draws, plain, Tensor.backward), 1 + world.rank)()
    actual = world.seeded(partial(draws, sharded.forward, finish), 1 + world.rank)()

    require_ranks_differ(world, expected, "the plain model's draws")
    assert_same_tensors(actual, expected, "wrong random numbers")


def _hook(module: nn.Module, kind: str) -> list[Any]:
    """Each changes what passes it, so that a call too many or too few shows."""
    if kind == "forward":
        return [
            module.register_forward_pre_hook(lambda _, a, k: ((a[0] * 0.75,), k), with_kwargs=True),
            module.register_forward_hook(lambda _, given, output: output * -1.25),
            module.register_forward_hook(lambda _, given, output: output + 0.25, prepend=True),
        ]
    return [
        module.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 0.75,)),
        module.register_full_backward_hook(lambda _, grads, later: (grads[0] * -1.25,)),
    ]


@clause("module.hooks", Level.OPTIONAL, profile=Profile.IRREGULAR, since="0.2.1")
@each_casting
@cases("early", before_sharding=True, after_sharding=False)
@cases("kind", forward="forward", backward="backward")
def test_hooks(fsdp_world: World, kind: str, early: bool, options: Arguments) -> None:
    """Hooks on the root, on a unit and on a layer, from before sharding or after, must run once in
    each pass, and what they return must be used. Once removed, they must not run."""
    handles: list[Any] = []

    def attach(modules: dict[str, nn.Module]) -> None:
        for path in ("", "inner", "inner.entry", "head"):
            handles.extend(_hook(modules[path], kind))

    prepare = (lambda model: attach(dict(model.named_modules()))) if early else None
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, Nested.UNITS, **options), prepare=prepare)
    for modules in modules_of(trial)[early:]:
        attach(modules)

    train_by(trial, trial.forward)
    for handle in handles:
        handle.remove()
    train_by(trial, trial.forward, 1)


@clause("module.parameter_hooks", Level.RECOMMENDED, profile=Profile.IRREGULAR, since="0.2.1")
def test_parameter_hooks(fsdp_world: World) -> None:
    """A hook that was put on a parameter before sharding, such as one that masks some rows of its
    gradient, should go on changing that gradient, or the model should be refused."""

    def build() -> nn.Module:
        model = Nested()
        for weight in (model.stem.weight, model.head.weight):
            weight.register_hook(lambda grad: grad * 0.5)
        return model

    with fsdp_world.may_refuse(Situation.UNUSUAL_PARAMETER):
        fsdp_world.trial(fsdp_world.recipe(build, Nested.UNITS)).train(2)


@clause(
    "module.state_hooks",
    Level.RECOMMENDED,
    needs=[Capability.STATE_DICT, Capability.LOAD_STATE_DICT],
    profile=Profile.CHECKPOINTING,
    effect=Effect.LOST_STATE,
    since="0.2.1",
)
@cases("layer", extra_state=holders.Noted, renamed=holders.renamed)
def test_state_hooks(fsdp_world: World, layer: Factory) -> None:
    """A module's extra state, and what its hooks make of its state dict, should be saved and loaded
    as by the plain model."""
    world, build = fsdp_world, partial(holders.around, layer)
    sharded = world.shard(world.recipe(build, holders.UNITS))
    other, own = world.seeded(build, 1)(), world.seeded(build)()

    for expected in (own.state_dict(), other.state_dict()):
        state = sharded.state_dict()
        extra = [name for name, value in expected.items() if not isinstance(value, Tensor)]
        found, wanted = ([each.pop(name, None) for name in extra] for each in (state, expected))
        assert found == wanted, f"the extra state must be {wanted}, but is {found}"
        assert_same_tensors(state, expected, "wrong state dict")
        sharded.load_state_dict(other.state_dict())
