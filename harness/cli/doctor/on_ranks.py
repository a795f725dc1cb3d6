"""The doctor's checks on real ranks. A docstring gives the subject, and then what to fix."""

from __future__ import annotations

import gc
import time
from collections.abc import Mapping

import pytest
import torch
import torch.distributed as dist
from torch import Generator, Tensor, nn

from fsdp_conformance.harness.adapter.base import SHARDED_METHODS, Adapter, Sharded
from fsdp_conformance.harness.adapter.capabilities import IN_PASS, REFUSALS, Capability
from fsdp_conformance.harness.adapter.recipe import Recipe
from fsdp_conformance.harness.probes.collectives import record_collectives
from fsdp_conformance.harness.probes.memory import Meter
from fsdp_conformance.harness.signals import Refused
from fsdp_conformance.harness.testing.compare import assert_close
from fsdp_conformance.harness.testing.loop_trial import LoopTrial
from fsdp_conformance.harness.testing.trial import Trial
from fsdp_conformance.harness.testing.world import World

TRAFFIC = "collectives"
"""The series of bytes that one forward and backward sent."""
_GATHERS = ("all_gather", "broadcast")


class NoLibrary(Adapter):
    def shard(self, recipe: Recipe) -> Sharded:
        raise Refused("only the machine is under test")


class _Model(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))
        self.register_buffer("marker", torch.rand(2))

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randn(2, 3, generator=generator),)


def _trial(world: World) -> Trial:
    return world.trial(world.recipe(_Model, ["2"]))


def _assert_on_cpu(named: Mapping[str, Tensor]) -> None:
    wrong = [name for name, each in named.items() if not (isinstance(each, Tensor) and each.is_cpu)]
    assert not wrong, f"these are no CPU tensors: {wrong}"


def test_all_reduce(fsdp_world: World) -> None:
    """all-reduce

    See the error above. For NCCL, run again with NCCL_DEBUG=INFO; containers need enough shared
    memory, as from --shm-size=1g."""
    world = fsdp_world
    value = torch.tensor(world.rank + 1.0, device=world.device)
    dist.all_reduce(value, group=world.group)
    assert_close(value, torch.tensor(world.size * (world.size + 1) / 2), "the sum")


def test_shard(fsdp_world: World) -> None:
    """shard

    `shard` must call `recipe.model()` once, shard that on `recipe.device`, and return a Sharded.
    If the library calls torch.cuda and there is no GPU, set `cuda_on_sim = True` on the adapter."""
    sharded = _trial(fsdp_world).sharded
    assert isinstance(sharded, Sharded), f"shard() returned a {type(sharded).__name__}"


def test_full_state(fsdp_world: World) -> None:
    """full_state

    It must give every rank whole CPU copies of all parameters and buffers, under the plain model's
    names."""
    _assert_on_cpu(_trial(fsdp_world).check_state())


def test_forward(fsdp_world: World) -> None:
    """forward

    It must give what the plain model gives. Its inputs are on `recipe.device`.
    If the library calls torch.cuda and there is no GPU, set `cuda_on_sim = True` on the adapter."""
    _trial(fsdp_world).forward()


def test_gradients(fsdp_world: World) -> None:
    """backward and full_grads

    `full_grads` must give every rank whole CPU copies of the gradients, averaged over the ranks,
    under the plain model's names. If the adapter does that, the fault is the library's."""
    trial = _trial(fsdp_world)
    with record_collectives() as wire:
        trial.backward(trial.forward())
    fsdp_world.record(TRAFFIC, [("all", sum(each.nbytes for each in wire))])
    fsdp_world.record(TRAFFIC, [("gathered", sum(c.nbytes for c in wire if c.op in _GATHERS))])
    trial.check_grads()
    _assert_on_cpu(trial.sharded.full_grads())


def test_steps(fsdp_world: World) -> None:
    """step and zero_grad

    Build the optimizer after sharding, with `recipe.build_optimizer`, and turn off the library's
    own clipping and scaling. If the adapter does that, the fault is the library's."""
    _trial(fsdp_world).train(2)


def test_release(fsdp_world: World) -> None:
    """release

    Each case would cost fresh ranks. Undo what keeps the model alive, such as the library's hooks
    or caches, in `Sharded.close` or `Adapter.reset_library`."""
    world = fsdp_world
    if not world.hardware.is_accelerator:
        return
    meter = Meter(world.device)
    _trial(world).train(1)
    world.close()
    world.adapter.reset_library()
    for _ in range(20):  # Autograd's thread lets go of the last graph a little later.
        gc.collect()
        if not (held := meter.held()):
            break
        time.sleep(0.01)
    if left := max(world.gather(held)):
        pytest.skip(f"{left} bytes stay on the device after a model is dropped")


def test_fit(fsdp_world: World) -> None:
    """fit

    It must take one step for each batch, with the optimizer from `recipe.build_optimizer`, and
    return the whole state under the plain model's names."""
    trial = LoopTrial(fsdp_world, fsdp_world.recipe(_Model, ["2"]))
    _assert_on_cpu(trial.fit(trial.loop(trial.batches(2))))


def test_capabilities(fsdp_world: World) -> None:
    """capabilities

    Add what is missing, or take the capability out of `capabilities`."""
    adapter, kind = fsdp_world.adapter, type(_trial(fsdp_world).sharded)
    missing = [
        f"{kind.__name__}.{name}() for '{capability}'"
        for capability in sorted(adapter.capabilities)
        for name in SHARDED_METHODS.get(capability, ())
        if getattr(kind, name) is getattr(Sharded, name)
    ]
    if missing:
        raise AssertionError(f"the adapter lacks {', '.join(missing)}")


def test_wording(fsdp_world: World) -> None:
    """refusals

    Say in `wording` how the library words each. If it does not refuse, those clauses will fail."""
    unworded = [
        f"Situation.{situation.name}"
        for situation, needs in REFUSALS.items()
        if fsdp_world.supports(*needs) and situation not in fsdp_world.adapter.wording
        if not (situation in IN_PASS and fsdp_world.supports(Capability.SUMMON_IN_PASS))
    ]
    if unworded:
        pytest.skip(f"the declared capabilities require a refusal of {', '.join(unworded)}")
