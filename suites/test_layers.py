"""What a layer over FSDP does for its users: it applies policies, casts the model, loads it on one
rank, recomputes activations and writes whole checkpoints."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdp_conformance.harness import (
    Capability,
    ClassPolicy,
    Effect,
    HostMeter,
    Level,
    Meter,
    Policy,
    Precision,
    Situation,
    Strategy,
    World,
    adam,
    assert_close,
    clause,
    min_world_size,
    pairwise,
    world_size,
)
from fsdp_conformance.models import Dense, Nested
from fsdp_conformance.models.scripted import Caller, chain
from fsdp_conformance.models.stack import Stack
from fsdp_conformance.suites._bounds import DEPTHS
from fsdp_conformance.suites._cases import LOW, OFFLOADS, Arguments, cases, each_casting, total
from fsdp_conformance.suites._checks import assert_dtype
from fsdp_conformance.suites._footprint import Footprint, Phase, assert_within, sizes_on
from fsdp_conformance.suites._saving import (
    PRECISIONS,
    Checkpoint,
    assert_identical,
    reseeded,
    resume,
    trained,
)
from fsdp_conformance.suites._stepping import StepProbe
from fsdp_conformance.suites._training import rounded, rounds_masters, train_by
from fsdp_conformance.suites._units import may_refuse_policy

BF16 = torch.bfloat16
TRUE, ONCE = [Capability.TRUE_PRECISION], [Capability.RANK0_LOADING]
RECOMPUTING, WHOLE = [Capability.ACTIVATION_CHECKPOINTING], [Capability.WHOLE_CHECKPOINT]
ON_DISK = Checkpoint(
    tuple(WHOLE),
    lambda sharded, folder: sharded.save_whole(folder),
    lambda sharded, folder: sharded.load_whole(folder),
)

optional = partial(clause, level=Level.OPTIONAL, since="0.2.3")


@clause(
    "wrap.unmatched_class",
    Level.RECOMMENDED,
    needs=[Capability.CLASS_POLICY, Capability.OWN_POLICIES],
    effect=Effect.WASTE,
    since="0.2.3",
)
def test_unmatched_class(fsdp_world: World) -> None:
    """A class policy that matches no module should be refused, or be warned of on some rank.

    Otherwise the whole model is gathered at once, and sharding saves little. The error or warning
    is in the adapter's words, or names the class."""
    world, absent = fsdp_world, nn.Conv1d
    with may_refuse_policy(world, absent):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            world.shard(world.recipe(Nested, ClassPolicy((absent,))))
        said = [each.message for each in caught if isinstance(each.message, Warning)]
        worded = any(world.is_refusal(Situation.UNMATCHED_POLICY, each) for each in said)
        if not any(world.gather(worded or absent.__name__ in str(said))):
            raise AssertionError("a policy that matches no module gets no error and no warning")


@optional("precision.true_low", needs=TRUE)
@cases("offload", **OFFLOADS)
def test_true_low(fsdp_world: World, offload: bool) -> None:
    """Under true bf16, a model that is built in fp32 must train as its cast to bf16 does. The
    optimizer's weights, gradients and moments must all be bf16."""
    world, probe = fsdp_world, StepProbe(adam)
    recipe = world.recipe(
        rounded(Nested), Nested.UNITS, optimizer=probe, true_precision=BF16, cpu_offload=offload
    )
    trial = world.trial(recipe, reference=lambda: Nested().to(BF16))
    trial.computes_in(BF16)

    for _ in range(2):
        trial.backward(trial.forward(*(each.detach().to(BF16) for each in trial.batch())))
        trial.finish_step()
        assert_dtype(probe.take_elementwise(), BF16, "what the optimizer steps")
        trial.realign()


@optional("memory.true_precision", needs=TRUE)
@min_world_size(2)
def test_true_precision_memory(fsdp_world: World) -> None:
    """Under true bf16 a rank must hold half the bytes of fp32, and so no wider copy."""
    footprint = Footprint(fsdp_world, true_precision=BF16, dtype=BF16, optimizer=adam)

    footprint.gradient_buffer *= 0.5
    footprint.assert_holds(Phase.AFTER_STEP, 2)


def loaded_once(world: World, model: Callable[[], nn.Module]) -> nn.Module:
    """The model on rank 0. On the others its parameters are on the meta device."""
    if world.rank == 0:
        return model()
    built = reseeded(world, model)()
    for module in built.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            module.register_parameter(name, nn.Parameter(weight.to("meta"), weight.requires_grad))
    return built


@optional("init.from_rank0", needs=ONCE)
@min_world_size(2)
@pairwise(units={"nested": Nested.UNITS, "single": ()}, precision=PRECISIONS, offload=OFFLOADS)
def test_from_rank0(
    fsdp_world: World, units: Sequence[str], precision: Precision | None, offload: bool
) -> None:
    """Where only rank 0 has loaded the model, every rank must start from exactly its parameters and
    saved buffers, keep its own unsaved buffers, and train as if it had loaded the model too."""
    world = fsdp_world
    world.rounds_weights = bool(precision) and rounds_masters(world, precision=precision)
    whole = world.recipe(Nested, units, precision=precision, cpu_offload=offload)
    build = partial(loaded_once, world, Nested)
    recipe = world.recipe(
        build, units, precision=precision, cpu_offload=offload, rank0_loading=True
    )
    trial = world.trial(recipe, reference=whole.model)

    assert_identical(trial.sharded.full_state(), whole.model().state_dict(), "wrong initial state")
    train_by(trial, trial.forward)


@optional("memory.from_rank0", needs=ONCE)
@world_size(4)
def test_from_rank0_memory(fsdp_world: World) -> None:
    """While a model that only rank 0 has loaded is sharded, the other ranks' hosts must hold
    nothing that grows with it, and every device no more than training will: two shares."""
    world, sizes = fsdp_world, sizes_on(fsdp_world)
    on_host, on_device = [], []
    for depth in DEPTHS:

        def build(depth: int = depth) -> nn.Module:
            with torch.device("meta" if world.rank else "cpu"):
                return Stack(depth, sizes.width)

        meter = Meter(world.device)
        with HostMeter() as host:
            world.shard(world.recipe(build, Stack.units(depth), rank0_loading=True))
        on_host.append(host.peak() if world.rank else 0)
        on_device.append(meter.peak())

    when, spare = Phase.SHARDING_PEAK, sizes.spare(working=True)
    assert_within(sizes, f"{when}, on the host", on_host, sizes.layer(0), spare, place="host")
    assert_within(sizes, when, on_device, sizes.layer(2), spare)


@optional("train.own_checkpointing", needs=RECOMPUTING)
@pairwise(
    units={"listed": Nested.UNITS, "policy": ClassPolicy((Dense,)), "single": ()},
    strategy={"full": Strategy.FULL, "grad-op": Strategy.GRAD_OP},
    precision={"fp32": None, "bf16": LOW},
)
def test_own_checkpointing(
    fsdp_world: World,
    units: Sequence[str] | Policy,
    strategy: Strategy,
    precision: Precision | None,
) -> None:
    """The library's own activation checkpointing must change no output, gradient or weight, and no
    name in the state, even where it finds no inner unit."""
    more: Arguments = {"strategy": strategy, "precision": precision}
    trial = fsdp_world.trial(
        fsdp_world.recipe(Nested, units, activation_checkpointing=True, **more)
    )

    train_by(trial, trial.forward)


@optional("train.own_checkpointing_dropout", needs=RECOMPUTING)
def test_own_checkpointing_dropout(fsdp_world: World) -> None:
    """A unit that the library computes again must draw the masks that it drew in forward.

    With other masks the gradients are those of another function, and nothing else shows it."""
    world = fsdp_world
    masks: defaultdict[int, list[Tensor]] = defaultdict(list)

    def dropping(module: Any, x: Tensor) -> Any:
        masks[id(module)].append(functional.dropout(x.new_ones(x.shape)))
        return module.layer(x * masks[id(module)][-1])

    build = partial(Caller, chain, dropping)
    sharded = world.shard(world.recipe(build, Caller.UNITS, activation_checkpointing=True))

    sharded.backward(total(sharded.forward(torch.ones(9, 5, device=world.device))))

    for first, *again in masks.values():
        assert again, "a unit was not computed again in backward"
        assert_close(again[-1], first, "wrong dropout mask when a unit is computed again")


@optional("memory.own_checkpointing", needs=RECOMPUTING)
@min_world_size(2)
def test_own_checkpointing_memory(fsdp_world: World) -> None:
    """Under the library's own activation checkpointing each unit must keep only its input, and a
    recomputed unit must be freed again."""
    Footprint(fsdp_world, wide_batch=True, activation_checkpointing=True).assert_sharded_training()


@optional("state.whole_checkpoint", needs=WHOLE)
@each_casting
def test_whole_checkpoint(fsdp_world: World, options: Arguments, tmp_path: Path) -> None:
    """A model that has never run must resume from a whole checkpoint on disk, and go on exactly as
    the one that never stopped."""
    resume(
        fsdp_world, ON_DISK, tmp_path / "saved", optimizer=adam, whole_checkpoint=True, **options
    )


@optional("state.whole_checkpoint_alone", needs=WHOLE)
@cases("options", plain={}, bf16={"precision": LOW}, recomputed={"activation_checkpointing": True})
def test_whole_checkpoint_alone(fsdp_world: World, options: Arguments, tmp_path: Path) -> None:
    """One process must find the model's state in a whole checkpoint: plain tensors, under the
    original names and in master precision."""
    world = fsdp_world
    trial = trained(world, whole_checkpoint=True, **options)

    trial.sharded.save_whole(tmp_path / "saved")

    expected = trial.sharded.full_state()
    world.gather(None)  # Rank 0 has finished writing.
    assert_identical(world.adapter.read_whole(tmp_path / "saved"), expected, "wrong saved state")
