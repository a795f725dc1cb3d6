"""init: a model that is built on the meta device, and gets its values as it is sharded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness import (
    Capability,
    ClassPolicy,
    Level,
    Policy,
    Precision,
    Strategy,
    Trial,
    World,
    assert_same_tensors,
    clause,
    min_world_size,
    pairwise,
    precondition,
    world_size,
)
from fsdp_conformance.models import initialised
from fsdp_conformance.models.initialised import BOUND, SPREAD, Initialiser, Layer, Layers
from fsdp_conformance.suites._cases import OFFLOADS, Arguments, cases
from fsdp_conformance.suites._checks import assert_device, copies
from fsdp_conformance.suites._saving import PRECISIONS, assert_identical

META = [Capability.META_INIT]
WIDE = 63
"""A width at which each weight has about 4000 elements."""

each_wrapping = cases("units", single=(), nested=Layers.UNITS)


def from_meta(
    world: World,
    initialiser: Initialiser,
    units: Sequence[str] | Policy = Layers.UNITS,
    *,
    width: int = 5,
    tied: bool = False,
    expected: Initialiser | None = None,
    **more: Any,
) -> Trial:
    """A trial of a model that is built on the meta device, against one that is built eagerly."""

    def build() -> nn.Module:
        with torch.device("meta"):
            model = Layers(initialiser, width, tied=tied)
        precondition(all(each.is_meta for each in model.parameters()), "the model has no memory")
        return model

    recipe = world.recipe(build, units, meta_init=True, **more)
    return world.trial(recipe, reference=lambda: Layers(expected or initialiser, width, tied=tied))


def row_for_each(world: World) -> int:
    """An odd width that is no less than the number of ranks. `ramp` copies a whole tensor into a
    weight, and DTensor refuses to cut one that has fewer rows than that."""
    return max(5, world.size | 1)


def assert_as_eager(trial: Trial) -> None:
    """Collective: every parameter and buffer is exactly the eager model's, and training agrees."""
    __tracebackhide__ = True
    eager = trial.recipe.model()
    assert_identical(trial.sharded.full_state(), eager.state_dict(), "wrong initial state")
    buffers = trial.probe.buffers()
    assert_device(buffers, trial.recipe.device, "the buffers")
    assert_identical(buffers, dict(eager.named_buffers()), "wrong initial buffers")
    trial.train(2)


def drawn(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that a random initialiser fills."""
    return {name: each for name, each in state.items() if each.is_floating_point()}


def assert_no_repeats(named: Mapping[str, Tensor], allowed: int) -> None:
    __tracebackhide__ = True
    values = torch.cat([each.flatten() for each in named.values()])
    repeats = len(values) - len(values.unique())
    assert repeats <= allowed, f"{repeats} of {len(values)} random values are copies of others"


@clause("init.constants", Level.OPTIONAL, needs=META)
@pairwise(
    units={"nested": Layers.UNITS, "single": (), "policy": ClassPolicy((Layer,))},
    precision=PRECISIONS,
    offload=OFFLOADS,
)
def test_constants(
    fsdp_world: World, units: Sequence[str] | Policy, precision: Precision | None, offload: bool
) -> None:
    """Where `reset_parameters` writes constants, a model from the meta device must get exactly the
    parameters and buffers of eager construction, unsaved and integer ones too, and train alike."""
    options: Arguments = {"precision": precision, "cpu_offload": offload}
    assert_as_eager(from_meta(fsdp_world, initialised.constants, units, **options))


@clause("init.by_position", Level.OPTIONAL, needs=META)
@cases("initialiser", ramp=initialised.ramp, blank_row=initialised.blank_row)
def test_by_position(fsdp_world: World, initialiser: Initialiser) -> None:
    """`reset_parameters` must act on a parameter as a whole: values that depend on an element's
    position, and a write to one row, must come out as in eager construction."""
    width = row_for_each(fsdp_world) if initialiser is initialised.ramp else 5
    assert_as_eager(from_meta(fsdp_world, initialiser, width=width))


@clause("init.tied", Level.OPTIONAL, needs=META)
@each_wrapping
def test_tied(fsdp_world: World, units: Sequence[str]) -> None:
    """Weights that are tied on the meta device must get the eager values, and stay one parameter
    in training."""
    assert_as_eager(from_meta(fsdp_world, initialised.constants, units, tied=True))


@clause("init.deferred", Level.OPTIONAL, needs=[*META, Capability.DEFERRED_INIT])
@each_wrapping
def test_deferred(fsdp_world: World, units: Sequence[str]) -> None:
    """An initialiser that is given to the library must fill every module in place of its
    `reset_parameters`, as it would an eager model."""

    @torch.no_grad()
    def initialise(module: nn.Module) -> None:
        if isinstance(module, Layer):
            initialised.ramp(module)

    ramp, unwanted = initialised.ramp, initialised.uniform
    more: Arguments = {"width": row_for_each(fsdp_world), "initialise": initialise}
    assert_as_eager(from_meta(fsdp_world, unwanted, units, expected=ramp, **more))


@clause("init.random", Level.OPTIONAL, needs=META)
@cases("name", uniform="uniform", normal="normal", kaiming="kaiming")
def test_random(fsdp_world: World, name: str) -> None:
    """A random `reset_parameters` must fill every element, with the range, mean and spread that it
    has in eager construction, also where these depend on the parameter's whole shape. The model
    must then train like a plain one with those values.

    The values themselves may differ from the eager ones. Mean and spread may be six standard
    errors off."""
    trial = from_meta(fsdp_world, getattr(initialised, name), width=WIDE)
    state = trial.sharded.full_state()

    bound = 7 * SPREAD if name == "normal" else BOUND * (1 + 1e-6)
    for path, values in drawn(state).items():
        error = 6 * SPREAD / values.numel() ** 0.5
        mean, spread = float(values.mean()), float(values.std())
        assert values.abs().max() <= bound, f"{path} has values beyond ±{bound:.3g}, or NaN"
        assert int((values == 0).sum()) <= 1, f"{path} has elements that were left at zero"
        assert abs(mean) <= error, f"{path} has mean {mean:.3g}, not 0"
        assert abs(spread - SPREAD) <= error / 2**0.5, (
            f"{path} has spread {spread:.3g}, not {SPREAD:.3g}"
        )
    trial.expect(state)
    trial.train(2)


@clause("init.shards_differ", Level.OPTIONAL, needs=META)
@min_world_size(2)
@cases("offload", resident=False, offload=True)
def test_shards_differ(fsdp_world: World, offload: bool) -> None:
    """With one seed on all ranks, a shard of a randomly initialised parameter must not be a copy
    of another shard, of the same parameter or of any other.

    Among so many single-precision numbers a few are equal by chance, so one in a hundred may be."""
    for initialiser in (initialised.uniform, initialised.uniform_weights):
        trial = from_meta(fsdp_world, initialiser, width=WIDE, cpu_offload=offload)
        state = trial.sharded.full_state()

        weights = {name: each for name, each in state.items() if name.endswith("weight")}
        assert_no_repeats(weights, allowed=sum(each.numel() for each in weights.values()) // 100)


@clause("init.small_shards_differ", Level.RECOMMENDED, needs=META)
@world_size(4)
def test_small_shards_differ(fsdp_world: World) -> None:
    """Shards of only a few elements should not be copies of each other either."""
    state = from_meta(fsdp_world, initialised.uniform).sharded.full_state()

    assert_no_repeats({name: state[name] for name in state if name.endswith("bias")}, allowed=1)


@clause(
    "init.replicas_agree",
    Level.OPTIONAL,
    needs=META,
    uses=lambda layout, **_: [] if layout == "buffers" else [Capability(layout)],
)
@min_world_size(2)
@cases("layout", buffers="buffers", no_shard="no_shard", hybrid="hybrid")
def test_replicas_agree(fsdp_world: World, layout: str) -> None:
    """With one seed on all ranks, whatever is replicated must be initialised alike on all of them:
    random buffers, an unsharded model, and the replicas of a hybrid."""
    world = fsdp_world
    layouts: dict[str, Arguments] = {
        "buffers": {},
        "no_shard": {"strategy": Strategy.NONE},
        "hybrid": {"replicas": world.size if world.size % 2 else 2},
    }
    trial = from_meta(world, initialised.uniform, **layouts[layout])

    mine = trial.sharded.full_state() | copies(trial.probe.buffers())

    assert_same_tensors(mine, world.gather(mine)[0], "the initial state differs from rank 0's")
    assert len(mine["head.gain"].unique()) > 1, "head.gain was not drawn at random"
