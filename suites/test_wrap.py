"""wrap: dividing a model into units, and its state among ranks."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

from torch import nn

from fsdp_conformance.harness import (
    AlwaysPolicy,
    Capability,
    ClassPolicy,
    Effect,
    Level,
    OptimizerFactory,
    Policy,
    Profile,
    Situation,
    SizePolicy,
    Strategy,
    Trial,
    World,
    adam,
    clause,
    default_loss,
    min_world_size,
)
from fsdp_conformance.models import Dense, Hollow, Nested
from fsdp_conformance.models.dense import Stage
from fsdp_conformance.models.layouts import Aliased, Chain, Experts, Gaps, Tied, Tiny, Wide
from fsdp_conformance.models.transformer import Transformer
from fsdp_conformance.suites._bounds import SHARE_SLACK, width_to_divide
from fsdp_conformance.suites._cases import cases, each_optimizer, each_strategy
from fsdp_conformance.suites._checks import (
    assert_divided,
    assert_used,
    require_ranks_differ,
    weights,
)
from fsdp_conformance.suites._gradients import SYNC, train_accumulating
from fsdp_conformance.suites._stepping import (
    EarlyState,
    StepProbe,
    assert_each_once,
    assert_shared_out,
)
from fsdp_conformance.suites._units import is_unit, may_refuse_policy, owned, owner, wrap_all

LOCAL = Capability.LOCAL_PARAMETERS
LEAVES = ("stem", "inner.entry", "inner.core", "head")
LARGE = ("stem", "inner.entry")
"""The leaves with over 41 elements. `inner` has 40 besides."""

Layout = tuple[Callable[[], nn.Module], Sequence[str]]
"""A model and its units."""

each_division = cases("units", single=(), nested=Wide.UNITS)


def wide(world: World) -> Callable[[], Wide]:
    return partial(Wide, width_to_divide(world.size))


def elements(trial: Trial) -> int:
    return sum(each.numel() for each in trial.reference.masters.values())


def assert_policy_picks(world: World, policy: Policy, *choices: Sequence[str]) -> None:
    """Collective: under `policy`, the units with parameters that `Nested` has are one of these
    choices, and it trains. A failure speaks of the first."""
    __tracebackhide__ = True
    trial = world.trial(world.recipe(Nested, policy))
    whole = weights(trial)
    found = {path for path in (*LEAVES, "inner") if is_unit(trial.sharded, path)}
    units = next((each for each in choices if set(each) == found), choices[0])
    for unit in [*units, ""]:
        try:
            assert_divided(world, trial.sharded, unit, owned(whole, unit, units))
        except KeyError:
            raise AssertionError(f"{policy} must make {unit!r} a unit") from None
    trial.train(2)


@clause("wrap.listed_units", Level.CORE)
@cases(
    "layout",
    single=(Nested, ()),
    nested=(Nested, Nested.UNITS),
    leaves=(Nested, LEAVES),
    grandchild=(Nested, ["inner.core"]),
    hollow_root=(Hollow, Hollow.UNITS),
)
def test_listed_units(fsdp_world: World, layout: Layout) -> None:
    """However a model is divided into units, sharding must leave every parameter and buffer
    exactly as it was, each module must compute with its whole and current parameters, and
    training must match the reference."""
    trial = fsdp_world.trial(fsdp_world.recipe(*layout), watch=True)

    for _ in range(2):
        whole = weights(trial)
        done = trial.forward()
        assert_used(trial, whole, "forward")
        trial.backward(done)
        trial.finish_step()
    trial.check_state()


@clause("wrap.parameters_divided", Level.CORE, profile=Profile.MEMORY, effect=Effect.WASTE)
@min_world_size(2)
@each_division
def test_parameters_divided(fsdp_world: World, units: Sequence[str]) -> None:
    """The parameters that the ranks' optimizers step must together hold each element of the model
    once, and no rank may hold much more than an equal share.

    The layout is free. A sixteenth of a share is allowed for padding and uneven cuts."""
    world, probe = fsdp_world, StepProbe(adam)
    trial = world.trial(world.recipe(wide(world), units, optimizer=probe))

    for _ in range(2):
        trial.backward(trial.forward())
        trial.finish_step()

        held = assert_shared_out(world, probe.take()["weight"], elements(trial), "parameters")
        assert_each_once(held, weights(trial), "the parameters")


@clause("wrap.gradients_divided", Level.CORE, profile=Profile.MEMORY, effect=Effect.WASTE)
@min_world_size(2)
@each_division
def test_gradients_divided(fsdp_world: World, units: Sequence[str]) -> None:
    """The gradients that the ranks' optimizers step with must be divided among the ranks: no rank
    may hold much more than an equal share."""
    world, probe = fsdp_world, StepProbe(adam)
    trial = world.trial(world.recipe(wide(world), units, optimizer=probe))

    for _ in range(2):
        trial.train(1)

        assert_shared_out(world, probe.take().get("grad"), elements(trial), "gradients")


@clause("wrap.optimizer_state_divided", Level.CORE, profile=Profile.MEMORY, effect=Effect.WASTE)
@min_world_size(2)
@each_division
def test_optimizer_state_divided(fsdp_world: World, units: Sequence[str]) -> None:
    """State that an optimizer keeps for each element must be divided among the ranks: no rank may
    hold much more than an equal share."""
    world, probe = fsdp_world, StepProbe(adam)
    trial = world.trial(world.recipe(wide(world), units, optimizer=probe))

    trial.train(2)

    held = probe.take()
    for moment in ("exp_avg", "exp_avg_sq"):
        assert_shared_out(world, held.get(moment), elements(trial), f"Adam's {moment}")


@clause("wrap.memory_divided", Level.CORE, profile=Profile.MEMORY, effect=Effect.WASTE)
@min_world_size(2)
def test_memory_divided(fsdp_world: World) -> None:
    """After sharding, after a backward and after a step, a rank's device must hold no more than
    its share of the parameters, gradients and optimizer state that exist then.

    This catches a whole copy that the optimizer never sees. Padding is allowed for, and so are
    working buffers of the size of two units."""
    world = fsdp_world
    world.require_accelerator("counting bytes")
    plain = wide(world)().to(world.device)
    x = plain.batch(world.generator())[0].detach().to(world.device)
    default_loss(plain(x)).backward()  # The device's own workspaces come into being here.
    size = sum(each.nbytes for each in plain.parameters())
    gc.collect()
    start = world.allocated_bytes() or 0

    def assert_holds(copies: int, when: str) -> None:
        held = (world.allocated_bytes() or 0) - start
        limit = int(SHARE_SLACK * copies * size / world.size + 2 * size / len(plain))
        tensors = [*plain.parameters()] * copies + [*plain.buffers()]
        limit += sum(world.granularity().most_added(t.nbytes / world.size) for t in tensors)
        assert held <= limit, f"{when} the device holds {held} bytes, and may hold {limit}"

    optimizer = EarlyState(adam)
    sharded = world.shard(world.recipe(wide(world), Wide.UNITS, optimizer=optimizer))
    early = optimizer.moments()
    assert_holds(1 + early + world.supports(Capability.GRADIENT_BUFFER), "after sharding")
    for moments in (early, 2):
        sharded.backward(default_loss(sharded.forward(x)))
        assert_holds(2 + moments, "after a backward")
        sharded.step()
        sharded.zero_grad(set_to_none=False)
        assert_holds(4, "after a step")


@clause("wrap.freed_after_use", Level.CORE, profile=Profile.MEMORY, effect=Effect.WASTE)
@min_world_size(2)
@cases("units", nested=Nested.UNITS, leaves=LEAVES)
def test_freed_after_use(fsdp_world: World, units: Sequence[str]) -> None:
    """The whole parameters of an inner unit must be freed after its forward, and those of every
    unit after backward."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, units), watch=True)

    for _ in range(3):
        done = trial.forward()
        kept = sorted(path for path in trial.probe.gathered() if owner(path, units))
        assert not kept, f"after forward, {kept} are still gathered"
        trial.backward(done)
        kept = sorted(trial.probe.gathered())
        assert not kept, f"after backward, {kept} are still gathered"
        trial.finish_step()


@clause(
    "wrap.root_freed",
    Level.OPTIONAL,
    needs=[Capability.FREES_ROOT],
    profile=Profile.MEMORY,
    effect=Effect.WASTE,
)
@min_world_size(2)
@cases("units", nested=Nested.UNITS, single=())
def test_root_freed(fsdp_world: World, units: Sequence[str]) -> None:
    """After a forward every unit must be freed, even the root, whose backward need not be
    next."""
    trial = fsdp_world.trial(fsdp_world.recipe(Nested, units), watch=True)

    for _ in range(2):
        done = trial.forward()
        kept = sorted(trial.probe.gathered())
        assert not kept, f"after forward, {kept} are still gathered"
        trial.backward(done)
        trial.finish_step()


@clause(
    "wrap.kept_until_backward",
    Level.OPTIONAL,
    needs=[Capability.SHARD_GRAD_OP],
    profile=Profile.MEMORY,
    effect=Effect.WASTE,
)
@min_world_size(2)
def test_kept_until_backward(fsdp_world: World) -> None:
    """When only gradients and optimizer state are sharded, every unit must stay gathered from its
    forward until its backward, and must then be freed. The optimizer must still step shards."""
    world, probe = fsdp_world, StepProbe(adam)
    recipe = world.recipe(wide(world), Wide.UNITS, optimizer=probe, strategy=Strategy.GRAD_OP)
    trial = world.trial(recipe, watch=True)

    for _ in range(2):
        done = trial.forward()
        freed = sorted({"0", *Wide.UNITS} - trial.probe.gathered())
        assert not freed, f"after forward, {freed} are freed already"
        trial.backward(done)
        kept = sorted(trial.probe.gathered())
        assert not kept, f"after backward, {kept} are still gathered"
        trial.finish_step()
        held = probe.take()
        for kind in ("grad", "exp_avg"):
            assert_shared_out(world, held.get(kind), elements(trial), kind)


@clause("wrap.by_hand", Level.OPTIONAL, needs=[Capability.WRAP, LOCAL])
@cases("units", single=(), nested=Nested.UNITS)
def test_by_hand(fsdp_world: World, units: Sequence[str]) -> None:
    """When modules are wrapped one at a time from the inside out, each unit must divide exactly
    those of its parameters that no unit inside it has taken, and the model must train."""
    world = fsdp_world
    recipe = world.recipe(Nested, units)

    trial = world.trial(recipe, by_hand=lambda m: wrap_all(world, m.to(world.device), units))

    for _ in range(2):
        whole = weights(trial)
        for unit in ["", *units]:
            assert_divided(world, trial.sharded, unit, owned(whole, unit, units))
        trial.train(1)


@clause("wrap.size_policy", Level.OPTIONAL, needs=[Capability.SIZE_POLICY, LOCAL])
@cases(
    "choice",
    just_reached=(40, [(*LARGE, "inner"), LARGE]),
    just_missed=(41, [LARGE, (*LARGE, "inner")]),
    never_reached=(1000, [()]),
)
def test_size_policy(fsdp_world: World, choice: tuple[int, Sequence[Sequence[str]]]) -> None:
    """A size policy must make a unit of each module that has more than the given number of elements
    outside the units within it, and of none that has fewer in all. The model must train.

    Libraries differ on whether the number itself is enough, and on counting inner units."""
    min_params, choices = choice
    assert_policy_picks(fsdp_world, SizePolicy(min_params), *choices)


@clause("wrap.class_policy", Level.OPTIONAL, needs=[Capability.CLASS_POLICY, LOCAL])
@cases(
    "choice",
    leaves=((Dense,), LEAVES),
    nested=((Dense, Stage), (*LEAVES, "inner")),
    absent=((nn.Conv1d,), ()),
)
def test_class_policy(
    fsdp_world: World, choice: tuple[tuple[type[nn.Module], ...], Sequence[str]]
) -> None:
    """A class policy must make a unit of every instance of its classes, also inside another, and
    of nothing else but the root. The model must train. A class that it lacks may be refused."""
    classes, units = choice
    with nullcontext() if units else may_refuse_policy(fsdp_world, classes[0]):
        assert_policy_picks(fsdp_world, ClassPolicy(classes), units)


@clause("wrap.always_policy", Level.OPTIONAL, needs=[Capability.ALWAYS_POLICY, LOCAL])
def test_always_policy(fsdp_world: World) -> None:
    """The policy that always wraps must make a unit of every module, and the model must train."""
    assert_policy_picks(fsdp_world, AlwaysPolicy(), (*LEAVES, "inner"))


@clause("wrap.units_without_parameters", Level.CORE)
@each_optimizer
def test_units_without_parameters(fsdp_world: World, optimizer: OptimizerFactory) -> None:
    """A unit that has no parameters of its own must pass values and gradients on, and must keep
    its buffers."""
    fsdp_world.trial(fsdp_world.recipe(Gaps, Gaps.UNITS, optimizer=optimizer)).train(3)


@clause("wrap.small_parameters", Level.CORE)
@each_optimizer
@cases("units", single=(), nested=Tiny.UNITS)
def test_small_parameters(
    fsdp_world: World, units: Sequence[str], optimizer: OptimizerFactory
) -> None:
    """Parameters and units with fewer rows or elements than there are ranks must train like any
    other, although some ranks hold nothing of them."""
    fsdp_world.trial(fsdp_world.recipe(Tiny, units, optimizer=optimizer)).train(3)


@clause("wrap.tied_parameters", Level.CORE)
@each_optimizer
@cases(
    "layout",
    embedding=(Transformer, Transformer.UNITS),
    weight=(Tied, ["1"]),
    around_unit=(Tied, ["1", "1.1"]),
    module=(lambda: Tied(whole_module=True), ["1"]),
)
def test_tied_parameters(fsdp_world: World, layout: Layout, optimizer: OptimizerFactory) -> None:
    """A parameter or module that occurs twice in one unit must stay one: it must get the sum of
    the gradients of its uses, be stepped once, and appear in the state under both names."""
    fsdp_world.trial(fsdp_world.recipe(*layout, optimizer=optimizer)).train(3)


@clause("wrap.aliased_parameter", Level.RECOMMENDED, profile=Profile.IRREGULAR)
def test_aliased_parameter(fsdp_world: World) -> None:
    """A parameter that one module holds under two names should be whole under both, and should
    stay one."""
    recipe = fsdp_world.recipe(lambda: Chain(7, Dense(7, 5), Aliased(), Dense(5, 3)), ["1"])
    fsdp_world.trial(recipe).train(2)


@clause(
    "wrap.tied_across_units",
    Level.CORE,
    profile=Profile.IRREGULAR,
    earlier_levels={"0.1": Level.RECOMMENDED},
)
@cases("units", siblings=["1.0", "1.2"], root_and_inner=["1.2"])
def test_tied_across_units(fsdp_world: World, units: Sequence[str]) -> None:
    """A parameter that occurs in two units must stay one, or else the model must be refused.
    It must never be untied in silence."""
    with fsdp_world.may_refuse(Situation.TIED_ACROSS_UNITS):
        fsdp_world.trial(fsdp_world.recipe(Tied, units)).train(3)


@clause("wrap.unwrapped_root", Level.OPTIONAL, needs=[Capability.UNWRAPPED_ROOT])
@each_strategy
def test_unwrapped_root(fsdp_world: World, strategy: Strategy) -> None:
    """Units that lie side by side under a root that is no unit must train as one model."""
    recipe = fsdp_world.recipe(Hollow, Hollow.UNITS, shard_root=False, strategy=strategy)
    fsdp_world.trial(recipe).train(3)


@clause("wrap.subgroup", Level.OPTIONAL, needs=[Capability.SUBGROUP])
@min_world_size(2)
@each_optimizer
def test_subgroup(fsdp_world: World, optimizer: OptimizerFactory) -> None:
    """Models in disjoint process groups must train apart: each must gather its parameters from
    its own group's ranks, and average its gradients over those alone."""
    world = fsdp_world
    group = world.subgroup([range(0, world.size, 2), range(1, world.size, 2)])
    own = world.seeded(Nested, offset=world.rank % 2)

    world.trial(world.recipe(own, Nested.UNITS, group=group, optimizer=optimizer)).train(3)


@clause("wrap.experts", Level.OPTIONAL, needs=[Capability.UNIT_GROUPS])
@min_world_size(2)
@each_optimizer
def test_experts(fsdp_world: World, optimizer: OptimizerFactory) -> None:
    """A unit in a group of one rank may differ by rank in size and values. It must get that rank's
    gradient alone, while the units around it are averaged over all, even on a busy device and over
    several backward passes."""
    world = fsdp_world
    alone = {"block.expert": world.subgroup([[rank] for rank in range(world.size)])}
    recipe = world.recipe(
        lambda: Experts(world.rank), Experts.UNITS, unit_groups=alone, optimizer=optimizer
    )

    def delay(model: Experts) -> None:
        model.block.get_submodule("expert").register_forward_hook(lambda *_: world.keep_busy())

    trial = world.trial(recipe, prepare=delay)

    experts = owned(trial.reference.masters, "block.expert", Experts.UNITS)
    require_ranks_differ(world, experts, "the experts")
    trial.train(3)
    train_accumulating(trial, SYNC, SYNC)
