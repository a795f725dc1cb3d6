"""ignored: modules that the library is told to leave to their owner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from fsdp_conformance.harness import (
    Capability,
    ClassPolicy,
    Level,
    OptimizerFactory,
    Policy,
    Situation,
    World,
    adam,
    assert_same_tensors,
    clause,
)
from fsdp_conformance.models import Dense, Nested, WithExtras
from fsdp_conformance.models.dense import Stage
from fsdp_conformance.suites._cases import cases, each_optimizer
from fsdp_conformance.suites._checks import assert_divided, require_ranks_differ, weights
from fsdp_conformance.suites._units import is_unit, owned, wrap_inner

IGNORED = Capability.IGNORED_MODULES

each_place = cases(
    "ignored", in_root=["stem"], in_unit=["inner.entry"], in_both=["stem", "inner.entry"]
)


@clause("ignored.differ_by_rank", Level.OPTIONAL, needs=[IGNORED, Capability.WRAP])
@each_optimizer
@cases("tell_root", root_told=True, root_untold=False)
def test_differ_by_rank(fsdp_world: World, tell_root: bool, optimizer: OptimizerFactory) -> None:
    """Ranks must be able to ignore different numbers of modules inside a unit, as long as the
    managed parameters are the same. Training must match the reference, in that unit and in those
    registered after it, whether or not the root is also told of the ignored modules."""
    world = fsdp_world
    paths = WithExtras.extra_paths(world.rank + 1)

    def by_hand(model: nn.Module) -> nn.Module:
        model.to(world.device)
        extras = [model.get_submodule(path) for path in paths]
        wrap_inner(world, model, ["block"], ignored=extras)
        wrap_inner(world, model, ["after"])
        return world.wrap(model, ignored=extras if tell_root else ())

    recipe = world.recipe(
        lambda: WithExtras(world.rank + 1), WithExtras.UNITS, ignored=paths, optimizer=optimizer
    )
    world.trial(recipe, by_hand=by_hand).train(3)


@clause("ignored.contains_unit", Level.OPTIONAL, needs=[IGNORED, Capability.LOCAL_PARAMETERS])
@each_optimizer
def test_contains_unit(fsdp_world: World, optimizer: OptimizerFactory) -> None:
    """When an ignored module contains a unit, its plain parameters must stay out of the root's
    shard, and must keep their local gradients. That unit must be sharded and averaged, or be left
    alone with the rest, or the model must be refused."""
    world = fsdp_world
    recipe = world.recipe(Nested, ["inner.core", "head"], ignored=["inner"], optimizer=optimizer)
    units = []
    with world.may_refuse(Situation.IGNORED_UNIT):
        units = ["inner.core"] * is_unit(world.shard(recipe), "inner.core") + ["head"]
    if not units:
        return
    trial = world.trial(recipe, local=[] if "inner.core" in units else ["inner.core"])

    for _ in range(2):
        ignores = replace(recipe, units=tuple(units)).ignores
        whole = {name: weight for name, weight in weights(trial).items() if not ignores(name)}
        for unit in ["", *units]:
            assert_divided(world, trial.sharded, unit, owned(whole, unit, units))
        trial.train(2)


@clause(
    "ignored.unit_refused",
    Level.OPTIONAL,
    needs=[IGNORED, Capability.REFUSES_IGNORED_UNIT, Capability.WRAP],
)
@cases("unit", child="head", grandchild="inner.core")
def test_unit_refused(fsdp_world: World, unit: str) -> None:
    """Naming a unit as an ignored module must be refused, and must leave the model usable."""
    world = fsdp_world

    def by_hand(model: nn.Module) -> nn.Module:
        wrap_inner(world, model.to(world.device), [unit])
        with world.refuses(Situation.IGNORED_UNIT):
            world.wrap(model, ignored=[model.get_submodule("stem"), model.get_submodule(unit)])
        return world.wrap(model)

    world.trial(world.recipe(Nested, [unit]), by_hand=by_hand).train(2)


@clause("ignored.stay_local", Level.OPTIONAL, needs=[IGNORED])
@cases("units", listed=Nested.UNITS, policy=ClassPolicy((Dense,)), stages=ClassPolicy((Stage,)))
@each_place
def test_stay_local(
    fsdp_world: World, ignored: Sequence[str], units: Sequence[str] | Policy
) -> None:
    """Ignored parameters must stay whole on their modules, and must get the gradient of this
    rank's batch alone, while the gradients of all others are averaged."""
    world = fsdp_world
    trial = world.trial(world.recipe(Nested, units, ignored=ignored))
    names = [name for name in trial.reference.masters if trial.recipe.ignores(name)]

    for _ in range(3):
        trial.backward(trial.forward())

        sides = (trial.probe.parameters(), trial.reference.masters, trial.baseline.masters)
        grads = [{name: side[name].grad for name in names} for side in sides]
        require_ranks_differ(world, {n: trial.reference.grads()[n] for n in names}, "gradients")
        trial.check([{name: side[name] for name in names} for side in sides], "ignored parameter")
        trial.check(grads, "local gradient")
        trial.finish_step()
    trial.check_state()


@clause("ignored.state_dict", Level.OPTIONAL, needs=[IGNORED, Capability.STATE_DICT])
@cases("steps", fresh=0, trained=2)
@each_place
def test_state_dict(fsdp_world: World, ignored: Sequence[str], steps: int) -> None:
    """The full state dict must hold ignored parameters and buffers under their original names
    without copying them, and must load into a zeroed plain model."""
    world = fsdp_world
    trial = world.trial(world.recipe(Nested, Nested.UNITS, ignored=ignored, optimizer=adam))
    trial.train(steps)
    plain = Nested()
    for tensor in plain.state_dict().values():
        tensor.zero_()

    state = trial.sharded.state_dict()

    trial.check_state(state)
    live = trial.probe.parameters() | trial.probe.buffers()
    names = [name for name in state if trial.recipe.ignores(name)]
    copied = [name for name in names if state[name].data_ptr() != live[name].data_ptr()]
    assert not copied, f"the state dict holds copies of the ignored {copied}"
    plain.load_state_dict(state)
    assert_same_tensors(plain.state_dict(), state, "the plain model after loading")
    trial.train(1)
