"""Follow a model's bytes on the device through one training step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness.adapter.capabilities import Capability
from fsdp_conformance.harness.adapter.recipe import Recipe
from fsdp_conformance.harness.cli.explain.data import Request, Usage
from fsdp_conformance.harness.probes.memory import Meter
from fsdp_conformance.harness.probes.structures import named_tensors
from fsdp_conformance.harness.testing.world import World


def _local_bytes(tensors: Iterable[Any]) -> int:
    shards = (getattr(each, "_local_tensor", each) for each in tensors if isinstance(each, Tensor))
    return sum(each.nbytes for each in shards if each.device.type != "cpu")


class _Tracer:
    """Samples the allocator at each module that has parameters, in forward and in backward."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._used: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self.resting: set[int] = set()
        """The addresses of what the optimizer steps, which is never a gathered copy."""
        self.phase = ""
        self.samples: list[tuple[str, int, int]] = []
        """The phase, the peak, and the whole bytes of the modules that backward has left."""
        self.most_gathered = 0
        self._passed = self._current = 0

    def attach(self, model: nn.Module) -> None:
        for module in model.modules():
            if own := dict(module.named_parameters(recurse=False)):
                trainable = sum(each.nbytes for each in own.values() if each.requires_grad)
                # Not a hook, since a library's own may already have freed the parameters.
                module.forward = partial(
                    self._forward, module, module.forward, list(own), trainable
                )

    def _forward(
        self, module: nn.Module, plain: Any, names: list[str], size: int, *args: Any, **kwargs: Any
    ) -> Any:
        for name in names:
            storage = getattr(module, name).untyped_storage()
            self._used[id(storage)] = weakref.ref(storage)
        output = plain(*args, **kwargs)
        self.sample()
        tensors = [each for each in named_tensors(output, "").values() if each.requires_grad]
        if tensors and self.phase == "forward":
            tensors[0].register_hook(lambda _: self._backward(size))
        return output

    def _backward(self, size: int) -> None:
        self.sample()
        self._passed += self._current
        self._current = size

    def gathered(self) -> int:
        alive = [storage for ref in self._used.values() if (storage := ref()) is not None]
        return sum(each.nbytes() for each in alive if each.data_ptr() not in self.resting)

    def enter(self, phase: str) -> None:
        self.sample()
        self.phase, self._passed, self._current = phase, 0, 0

    def sample(self) -> None:
        peak = self._meter.peak()
        if self.phase:
            self.samples.append((self.phase, peak, self._passed))
            self.most_gathered = max(self.most_gathered, self.gathered())


def measure(
    world: World,
    recipe: Recipe,
    call: Callable[[Any], Tensor],
    request: Request,
    around_forward: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Usage:
    """Collective: shard the recipe, warm up with one step, and measure the next."""
    meter = Meter(world.device)
    tracer = _Tracer(meter)
    optimizers: list[torch.optim.Optimizer] = []
    trainable: list[int] = []

    def model() -> nn.Module:
        plain = recipe.model()
        trainable.append(sum(each.nbytes for each in plain.parameters() if each.requires_grad))
        tracer.attach(plain)
        return plain

    def optimizer(parameters: Iterable[Any]) -> torch.optim.Optimizer:
        optimizers.append(recipe.optimizer(parameters))
        return optimizers[-1]

    if request.no_sync:
        world.require(Capability.NO_SYNC)
    sharded = world.shard(replace(recipe, model=model, optimizer=optimizer))
    start_up = meter.peak()
    weights = [each for group in optimizers[-1].param_groups for each in group["params"]]
    activations = accumulated = gradients = 0
    for measured in (False, True):
        local = (getattr(each, "_local_tensor", each) for each in weights)
        tracer.resting = {each.untyped_storage().data_ptr() for each in local}
        parameters, at_rest = _local_bytes(weights), meter.held()
        for left in reversed(range(request.accumulate)):
            with sharded.no_sync() if left and request.no_sync else nullcontext():
                tracer.enter("forward" * measured)
                before = meter.held() - tracer.gathered()
                with around_forward():
                    loss = call(sharded.forward)
                activations = meter.held() - tracer.gathered() - before
                tracer.enter("backward" * measured)
                sharded.backward(loss)
                del loss
            gradients = meter.held() - at_rest
            accumulated = gradients if left else accumulated
        shards = _local_bytes(each.grad for each in weights)
        tracer.enter("step" * measured)
        sharded.step()
        tracer.enter("")
        sharded.zero_grad()
    state = _local_bytes(v for each in optimizers[-1].state.values() for v in each.values())

    def divided(phase: str, peak: int, passed: int) -> int:
        """The part of a peak that more ranks would divide further."""
        if request.strategy == "none":
            return 0
        if phase == "step":
            return peak - (at_rest - parameters - state)
        done = 1 if request.accumulate > 1 else min(1, passed / trainable[0])
        return parameters + state + (0 if request.no_sync else round(done * shards))

    peak = max(peak for _, peak, _ in tracer.samples)
    reserved = world.hardware.reserved()
    return Usage(
        start_up=start_up,
        parameters=parameters,
        gradients=max(gradients, accumulated),
        optimizer=state,
        gathered=tracer.most_gathered,
        activations=max(activations, 0),
        peak=peak,
        reserved=reserved,
        accumulated=accumulated,
        timeline=[(sample[0], sample[1], divided(*sample)) for sample in tracer.samples],
    )
