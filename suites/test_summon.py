"""summon: making parameters whole for a while."""

from __future__ import annotations

import math

import pytest
import torch
from torch import Tensor, nn

from fsdp_conformance.harness import (
    Capability,
    Effect,
    Level,
    Precision,
    Situation,
    SummonRequest,
    World,
    assert_close,
    assert_same_tensors,
    clause,
    min_world_size,
    precondition,
    world_size,
)
from fsdp_conformance.models import Hollow, Nested, SingleLinear
from fsdp_conformance.suites._cases import (
    FP16,
    Arguments,
    cases,
    each_destination,
    each_option,
    when,
)
from fsdp_conformance.suites._checks import (
    CPU,
    Holdings,
    assert_divided,
    assert_used,
    copies,
    weights,
)
from fsdp_conformance.suites._summoning import (
    assert_same_listing,
    assert_summoned,
    assert_were_weights,
    assert_within_scope,
    attempt,
    edit,
    masters_behind,
    nested,
    shown_dtype,
    shown_whole,
)
from fsdp_conformance.suites._units import inside, owned, owner, wrap_all

SUMMON = Capability.SUMMON
LOCAL = Capability.LOCAL_PARAMETERS
ALL_UNITS = ("", *Nested.UNITS)

each_edited_unit = cases("unit", outer="", inner="inner", innermost="inner.core")
each_age = cases("steps", fresh=0, trained=1)
each_prefix = cases("prefix", bare="", prefixed="some.prefix")
each_recursion = cases("recurse", recurse=True, shallow=False)


# What is whole, and where


@clause("summon.values", Level.OPTIONAL, needs=[SUMMON])
@each_age
@each_option
def test_values(fsdp_world: World, options: Arguments, steps: int) -> None:
    """In a summon every parameter must have exactly the plain model's shape and values, in full
    precision and on the rank's device.

    Here and below, the waiver `summon_compute_copy` lets it show the values rounded to the dtype
    that forward computes in. The master weights themselves must be none the worse for that."""
    trial = nested(fsdp_world, steps, **options)

    with fsdp_world.summon(trial.sharded):
        summoned = assert_summoned(fsdp_world, trial, {})

    assert_were_weights(fsdp_world, summoned, trial)
    trial.train(1)


@clause(
    "summon.scope",
    Level.OPTIONAL,
    needs=[SUMMON, LOCAL],
    uses=lambda unit, recurse, **_: SummonRequest(unit=unit, recurse=recurse).needs(),
)
@each_recursion
@cases("unit", root="", inner="inner", innermost="inner.core")
def test_scope(fsdp_world: World, unit: str, recurse: bool) -> None:
    """A summon must make whole the unit that it names and, with `recurse`, the units inside that
    one. All other units must keep their shards."""
    trial = nested(fsdp_world, steps=1)
    scope = [each for each in ALL_UNITS if (inside(each, unit) if recurse else each == unit)]
    before, whole = Holdings.of(fsdp_world, trial), shown_whole(trial)

    with fsdp_world.summon(trial.sharded, unit=unit, recurse=recurse):
        before.assert_shards_kept(set(ALL_UNITS) - set(scope), "outside the summon's scope")
        names = [name for name in trial.reference.masters if owner(name, ALL_UNITS) in scope]
        assert_within_scope(fsdp_world, shown_whole(trial) - whole - set(names))
        summoned = copies({name: trial.probe.parameters()[name] for name in names})

    before.assert_restored("after the summon")
    assert_were_weights(fsdp_world, summoned, trial)
    trial.train(1)


@clause("summon.inner_first", Level.RECOMMENDED, needs=[SUMMON, Capability.SUMMON_UNIT])
def test_inner_first(fsdp_world: World) -> None:
    """An inner unit must be summonable before the root has ever run, and the root must then
    train."""
    trial = nested(fsdp_world)

    with fsdp_world.summon(trial.sharded, unit="head"):
        summoned = copies(owned(trial.probe.parameters(), "head", ALL_UNITS))

    assert_same_tensors(summoned, owned(trial.reference.masters, "head", ALL_UNITS), "summoned")
    trial.train(2)


@clause("summon.destination", Level.OPTIONAL, needs=[SUMMON, LOCAL])
@min_world_size(2)
@each_option
@each_destination
def test_destination(fsdp_world: World, destination: Arguments, options: Arguments) -> None:
    """With `offload_to_cpu` the whole parameters must be on the CPU. With `rank0_only` the other
    ranks must keep their shards. Values must be exact and in full precision, and on exit every
    shard must be back on its device, with nothing more held."""
    trial = nested(fsdp_world, **options)
    before = Holdings.of(fsdp_world, trial)

    with fsdp_world.summon(trial.sharded, **destination):
        summoned = assert_summoned(fsdp_world, trial, destination)
        if not summoned:
            before.assert_restored("during a summon on rank 0 only")

    before.assert_restored("after the summon")
    assert_were_weights(fsdp_world, summoned, trial)
    trial.train(1)


@clause("summon.busy_device", Level.OPTIONAL, needs=[SUMMON])
@min_world_size(2)
@each_option
@each_destination
def test_busy_device(fsdp_world: World, destination: Arguments, options: Arguments) -> None:
    """A summon must show the result of an optimizer step that the device has not finished yet."""
    trial = nested(fsdp_world, **options)
    trial.backward(trial.forward())

    fsdp_world.keep_busy()
    trial.step()
    with fsdp_world.summon(trial.sharded, **destination):
        summoned = assert_summoned(fsdp_world, trial, destination)

    assert_were_weights(fsdp_world, summoned, trial)
    trial.zero_grad()
    trial.train(1)


# Edits


@clause("summon.writeback", Level.OPTIONAL, needs=[SUMMON, Capability.SUMMON_WRITEBACK])
@each_age
@each_option
@each_edited_unit
def test_writeback(fsdp_world: World, unit: str, options: Arguments, steps: int) -> None:
    """With `writeback` an edit must persist exactly, in every element and in the next forward, and
    nothing else may change."""
    trial = nested(fsdp_world, steps, **options)
    masters = masters_behind(fsdp_world, trial)

    with fsdp_world.summon(trial.sharded, writeback=True):
        before = masters or copies(trial.probe.parameters())
        edited = edit(trial, unit)

    trial.expect(edited)
    forward = trial.forward()
    assert_used(trial, before | edited, "the forward after a summon with writeback")
    trial.backward(forward)
    assert_same_tensors(weights(trial), before | edited, "the weights after writeback")
    trial.finish_step()
    trial.train(1)


@clause(
    "summon.writeback_from_cpu",
    Level.OPTIONAL,
    needs=[SUMMON, Capability.SUMMON_WRITEBACK],
    uses=[Capability.SUMMON_OFFLOAD],
)
@min_world_size(2)
@each_option
def test_writeback_from_cpu(fsdp_world: World, options: Arguments) -> None:
    """With `writeback` and `offload_to_cpu`, edits made on the CPU must persist exactly."""
    trial = nested(fsdp_world, steps=1, **options)

    with fsdp_world.summon(trial.sharded, writeback=True, offload_to_cpu=True):
        edited = {name: value for unit in ALL_UNITS for name, value in edit(trial, unit).items()}

    trial.expect(edited)
    trial.check_state()
    trial.train(1)


@clause("summon.discard", Level.OPTIONAL, needs=[SUMMON])
@min_world_size(2)
@each_age
@each_option
@each_edited_unit
def test_discard(fsdp_world: World, unit: str, options: Arguments, steps: int) -> None:
    """Without `writeback` an edit must be discarded, in every element and in the next forward."""
    trial = nested(fsdp_world, steps, **options)
    masters = masters_behind(fsdp_world, trial)

    with fsdp_world.summon(trial.sharded, writeback=False):
        before = masters or copies(trial.probe.parameters())
        edit(trial, unit)

    forward = trial.forward()
    assert_used(trial, before, "the forward after a summon without writeback")
    trial.backward(forward)
    assert_same_tensors(weights(trial), before, "the weights after a discarded edit")
    trial.finish_step()
    trial.train(1)


@clause("summon.discard_on_one_rank", Level.OPTIONAL, needs=[SUMMON])
@world_size(1)
@each_option
@each_edited_unit
def test_discard_on_one_rank(fsdp_world: World, unit: str, options: Arguments) -> None:
    """On one rank an edit without `writeback` must be kept whole or discarded whole, and training
    must go on from the result. Under CPU offload it must be discarded.

    One rank shards nothing, so a library may hand out the master weights themselves.
    """
    trial = nested(fsdp_world, **options)

    with fsdp_world.summon(trial.sharded, writeback=False):
        edited = edit(trial, unit)

    state = trial.sharded.full_state()
    kept = any(torch.equal(state[name], value.float()) for name, value in edited.items())
    if kept and not options.get("cpu_offload"):
        trial.expect(edited)
    trial.check_state()
    trial.train(1)


# Refusals and errors


@clause(
    "summon.rank0_writeback_refused",
    Level.OPTIONAL,
    needs=[SUMMON, Capability.SUMMON_RANK0_ONLY, Capability.SUMMON_WRITEBACK],
    uses=when(Capability.SUMMON_NON_RECURSIVE, recurse=False),
)
@each_recursion
def test_rank0_writeback_refused(fsdp_world: World, recurse: bool) -> None:
    """A summon with both `rank0_only` and `writeback` must be refused on every rank, and must
    leave the model usable."""
    trial = nested(fsdp_world)

    with (
        fsdp_world.refuses(Situation.SUMMON_RANK0_WRITEBACK),
        fsdp_world.summon(trial.sharded, rank0_only=True, writeback=True, recurse=recurse),
    ):
        pass

    trial.train(2)


@clause("summon.in_forward_refused", Level.OPTIONAL, needs=[SUMMON], uses=[Capability.SUMMON_UNIT])
@cases("layer", outer="stem", inner="inner.core")
def test_in_forward_refused(fsdp_world: World, layer: str) -> None:
    """A summon during forward must be refused or, with `summon_in_pass`, must show a unit that is
    not in use. It must not disturb that step."""
    trial = nested(fsdp_world)
    attempts: list[bool] = []
    hook = attempt(fsdp_world, trial, Situation.SUMMON_IN_FORWARD, attempts)
    trial.probe.modules[layer].register_forward_pre_hook(hook)

    trial.train(2)

    precondition(len(attempts) == 2, "a summon was tried in each forward")


@clause("summon.in_backward_refused", Level.OPTIONAL, needs=[SUMMON], uses=[Capability.SUMMON_UNIT])
@cases("layer", outer="stem", inner="inner.core")
def test_in_backward_refused(fsdp_world: World, layer: str) -> None:
    """A summon during backward must be refused or, with `summon_in_pass`, must show a unit that is
    not in use. It must not disturb that step."""
    trial = nested(fsdp_world)
    attempts: list[bool] = []

    def arm(module: nn.Module, inputs: object, output: Tensor) -> None:
        output.register_hook(attempt(fsdp_world, trial, Situation.SUMMON_IN_BACKWARD, attempts))

    trial.probe.modules[layer].register_forward_hook(arm)

    trial.train(2)

    precondition(len(attempts) == 2, "a summon was tried in each backward")


@clause("summon.exception_reshards", Level.OPTIONAL, needs=[SUMMON, LOCAL], effect=Effect.WASTE)
@min_world_size(2)
@each_option
@cases(
    "arguments",
    discard={},
    writeback={"writeback": True},
    rank0_tocpu={"rank0_only": True, "offload_to_cpu": True},
)
def test_exception_reshards(fsdp_world: World, arguments: Arguments, options: Arguments) -> None:
    """An exception inside a summon must reach the caller, and every unit must be sharded again."""
    trial = nested(fsdp_world, steps=1, **options)
    before = Holdings.of(fsdp_world, trial)

    with pytest.raises(LookupError, match="own"), fsdp_world.summon(trial.sharded, **arguments):
        raise LookupError("the user's own error")

    before.assert_restored("after an exception in the summon")
    trial.train(1)


# What is gathered around forward and backward


@clause(
    "summon.resting_state",
    Level.OPTIONAL,
    needs=[Capability.KEEPS_ROOT_GATHERED],
    effect=Effect.WASTE,
)
@min_world_size(2)
@each_option
def test_resting_state(fsdp_world: World, options: Arguments) -> None:
    """After a forward the root must still be gathered and the inner units freed. After backward
    all units must be freed."""
    trial = nested(fsdp_world, **options)

    for _ in range(2):
        forward = trial.forward()
        assert trial.probe.gathered() == {"", "stem"}, "wrong modules are gathered after forward"
        trial.backward(forward)
        assert not trial.probe.gathered(), "modules are still gathered after backward"
        trial.finish_step()
    trial.check_state()


@clause("summon.keeps_state", Level.OPTIONAL, needs=[SUMMON, LOCAL], effect=Effect.WASTE)
@min_world_size(2)
@each_option
@each_destination
@pytest.mark.parametrize("moment", ["after-forward", "before-backward", "after-backward"])
def test_keeps_state(
    fsdp_world: World, moment: str, destination: Arguments, options: Arguments
) -> None:
    """A summon after a forward, between forward and backward, or after backward must show the
    right values, leave each unit as gathered or freed as it found it, and not harm the gradients.

    Under mixed precision a gathered copy has the wrong dtype for the summon, so it may be freed.
    """
    trial = nested(fsdp_world, **options)
    with torch.set_grad_enabled(moment != "after-forward"):
        forward = trial.forward()
    if moment == "after-backward":
        trial.backward(forward)
    before = Holdings.of(fsdp_world, trial)

    with fsdp_world.summon(trial.sharded, **destination):
        summoned = assert_summoned(fsdp_world, trial, destination)

    before.assert_restored("after the summon")
    if "precision" not in options:
        assert trial.probe.gathered() == before.gathered, "the summon freed a gathered unit"
    masters, dtype = trial.reference.masters, shown_dtype(fsdp_world, trial)
    assert_same_tensors(summoned, {n: masters[n].float().to(dtype) for n in summoned}, "summoned")
    if moment != "after-backward":
        trial.backward(forward if moment == "before-backward" else trial.forward())
    trial.finish_step()
    if "precision" in options:
        trial.realign()
    trial.train(1)


# Names


@clause("summon.names", Level.OPTIONAL, needs=[SUMMON, Capability.SUMMON_NAMES, Capability.WRAP])
@each_recursion
@each_prefix
def test_names(fsdp_world: World, prefix: str, recurse: bool) -> None:
    """In a summon, `named_parameters` and `named_buffers` must give the plain model's names, order
    and values, including buffers that were registered after wrapping."""
    world = fsdp_world

    def add_buffers(root: nn.Module, layer: nn.Module, device: torch.device) -> nn.Module:
        root.register_buffer("late", torch.arange(3.0, device=device))
        layer.register_buffer("later", torch.arange(5.0, device=device))
        return root

    def by_hand(model: Hollow) -> nn.Module:
        layer = model.inner.core
        return add_buffers(
            wrap_all(world, model.to(world.device), Hollow.UNITS), layer, world.device
        )

    def expected() -> nn.Module:
        model = Hollow()
        return add_buffers(model, model.inner.core, CPU)

    trial = world.trial(world.recipe(Hollow, Hollow.UNITS), by_hand=by_hand, reference=expected)

    with world.summon(trial.sharded):
        assert_same_listing(trial, prefix, recurse)

    trial.train(1)


@clause(
    "summon.names_on_root",
    Level.RECOMMENDED,
    needs=[SUMMON, Capability.SUMMON_NAMES],
    earlier_levels={"0.1": Level.OPTIONAL},
)
@each_recursion
@each_prefix
def test_names_on_root(fsdp_world: World, prefix: str, recurse: bool) -> None:
    """In a summon, parameters and buffers that sit directly on the model's root module must be
    listed as the plain model lists them."""
    trial = nested(fsdp_world)

    with fsdp_world.summon(trial.sharded):
        assert_same_listing(trial, prefix, recurse)

    trial.train(1)


# Shards


@clause("summon.shards_divide", Level.OPTIONAL, needs=[SUMMON, LOCAL])
@each_age
@each_option
def test_shards_divide(fsdp_world: World, options: Arguments, steps: int) -> None:
    """Between them, the ranks' shards of a unit must hold each element that a summon shows exactly
    once, in full precision, and nothing else but padding."""
    trial = nested(fsdp_world, steps, **options)

    with fsdp_world.summon(trial.sharded):
        whole = copies(trial.probe.parameters())

    whole = masters_behind(fsdp_world, trial) or whole
    for unit in ALL_UNITS:
        assert_divided(fsdp_world, trial.sharded, unit, owned(whole, unit, ALL_UNITS))
    trial.train(1)


@clause("summon.flat_shard", Level.OPTIONAL, needs=[SUMMON, LOCAL, Capability.FLAT_LAYOUT])
@cases("precision", plain=None, mixed=FP16)
def test_flat_shard(fsdp_world: World, precision: Precision | None) -> None:
    """In a flat layout, a linear layer of 121 elements must leave ceil(121 / N) on each of N
    ranks, and these must be that rank's slice of the summoned whole, padding aside."""
    world = fsdp_world
    trial = world.trial(world.recipe(SingleLinear, precision=precision))
    length = math.ceil(121 / world.size)

    for _ in range(2):
        with world.summon(trial.sharded):
            whole = copies(trial.probe.parameters())

        shard = torch.cat([each.flatten() for each in trial.sharded.local_parameters()])
        assert len(shard) == length, f"the shard has {len(shard)} elements, not {length}"
        flat = torch.cat([each.flatten() for each in whole.values()])
        mine = flat[world.rank * length :][:length]
        assert_close(shard[: len(mine)], mine, "this rank's slice")
        assert_were_weights(world, whole, trial)
        trial.train(1)
