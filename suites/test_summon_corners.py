"""summon: frozen weights, evaluation, similar names, and a parameter dtype by itself."""

from __future__ import annotations

import torch

from fsdp_conformance.harness import (
    Capability,
    Level,
    Precision,
    World,
    assert_same_tensors,
    clause,
)
from fsdp_conformance.models import Nested
from fsdp_conformance.models.stack import Stack
from fsdp_conformance.suites._cases import Arguments, cases
from fsdp_conformance.suites._checks import Holdings, assert_used, copies, weights
from fsdp_conformance.suites._summoning import (
    assert_summoned,
    assert_were_weights,
    assert_within_scope,
    edit,
    nested,
    shown_whole,
)
from fsdp_conformance.suites._training import evaluate, frozen

SUMMON = Capability.SUMMON
EDITS = [SUMMON, Capability.SUMMON_WRITEBACK]
LOW = Precision(torch.float16)


@clause("summon.low_parameters_only", Level.OPTIONAL, needs=[SUMMON, Capability.MIXED_PRECISION])
def test_low_parameters_only(fsdp_world: World) -> None:
    """Where only a parameter dtype is given, and none for buffers or the reduction, a summon must
    still show exactly the master weights."""
    trial = nested(fsdp_world, precision=LOW)

    with fsdp_world.summon(trial.sharded):
        summoned = assert_summoned(fsdp_world, trial, {})

    assert_were_weights(fsdp_world, summoned, trial)


@clause("summon.writeback_frozen", Level.OPTIONAL, needs=EDITS)
def test_writeback_frozen(fsdp_world: World) -> None:
    """With `writeback` an edit of a frozen unit must persist exactly."""
    trial = fsdp_world.trial(fsdp_world.recipe(frozen(Nested, ["inner.core"]), Nested.UNITS))
    trial.train(1)

    with fsdp_world.summon(trial.sharded, writeback=True):
        before = copies(trial.probe.parameters())
        edited = edit(trial, "inner.core")

    trial.expect(edited)
    assert_same_tensors(weights(trial), before | edited, "the weights after writeback")
    trial.train(1)


@clause("summon.writeback_between_evaluations", Level.OPTIONAL, needs=EDITS)
@cases("options", plain={}, mixed={"precision": LOW}, offload={"cpu_offload": True})
def test_writeback_between_evaluations(fsdp_world: World, options: Arguments) -> None:
    """An edit that is written back between two forwards without gradients, as to a moving average
    of a model, must be used by the second."""
    trial = nested(fsdp_world, **options)
    evaluate(trial)

    with fsdp_world.summon(trial.sharded, writeback=True):
        edited = edit(trial, "")
        for unit in Nested.UNITS:
            edited |= edit(trial, unit)

    trial.expect(edited)
    evaluate(trial)
    assert_used(trial, edited, "the evaluation after a summon with writeback")


@clause(
    "summon.similar_names",
    Level.OPTIONAL,
    needs=[SUMMON, Capability.SUMMON_UNIT, Capability.LOCAL_PARAMETERS],
)
def test_similar_names(fsdp_world: World) -> None:
    """A summon must not reach a unit whose name merely begins like that of the summoned one."""
    trial = fsdp_world.trial(fsdp_world.recipe(lambda: Stack(11, 5), ["1", "10"]))
    trial.train(1)
    before, whole = Holdings.of(fsdp_world, trial), shown_whole(trial)

    with fsdp_world.summon(trial.sharded, unit="1", recurse=True):
        before.assert_shards_kept({"10"}, "outside the summon's scope")
        assert_within_scope(fsdp_world, shown_whole(trial) - whole - {"1.weight", "1.bias"})
