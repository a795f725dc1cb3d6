"""Ties a unit to its module's forward, and to the backward of each such call."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable

from tinyfsdp.trees import differentiable, map_tensors
from tinyfsdp.unit import Unit


def call(unit: Unit, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `forward` with the unit's parameters whole."""
    if dtype := unit.shared.param_dtype:
        args, kwargs = map_tensors(
            (args, kwargs), lambda x: x.to(dtype) if x.is_floating_point() else x
        )
    backward = _Backward(unit)
    # A frozen parameter has no gradient to wait for. It is in use until the inputs have theirs.
    frozen = not all(shard.requires_grad for shard in unit.shards)
    inputs = differentiable((args, kwargs)) if frozen else []
    unit.hold()
    try:
        entered = _Entry.apply(backward, *unit.shards, *inputs)  # type: ignore[no-untyped-call]
        unit.show(entered[: len(unit.shards)])
        passed = dict(zip(inputs, entered[len(unit.shards) :], strict=True))
        args, kwargs = map_tensors((args, kwargs), lambda x: passed.get(x, x))
        output = forward(*args, **kwargs)
    finally:
        unit.release()
    for tensor in differentiable(output):
        # A view loses its hooks when it is changed in place, and its base does not.
        for each in (tensor, tensor._base):
            if each is not None and each.grad_fn:
                each.register_hook(backward.begin)
    return output


class _Backward:
    """Holds the unit from the first gradient of a call's outputs to the last of its inputs."""

    def __init__(self, unit: Unit) -> None:
        # A strong reference from autograd's C++ objects could close a cycle that Python cannot see.
        self.unit: Unit = weakref.proxy(unit)
        self._begun = False
        self._holding = False

    def begin(self, grad: Tensor | None = None) -> None:
        if not self._begun:
            self._begun = self._holding = True
            self.unit.hold()
            Variable._execution_engine.queue_callback(self._finish)

    def end(self) -> None:
        if self._holding:
            self._holding = False
            self.unit.release()

    def _finish(self) -> None:
        """Runs when the whole backward is over, on the stream of whoever called it."""
        self.end()
        self._begun = False
        streams = self.unit.shared.streams
        streams.compute.wait_stream(streams.reduce)


class _Entry(torch.autograd.Function):
    """From shards to whole parameters. Autograd comes back here after their last use."""

    @staticmethod
    def forward(ctx: Any, backward: _Backward, *tensors: Tensor) -> tuple[Tensor, ...]:
        unit, ctx.backward_of_call = backward.unit, backward
        wholes = unit.wholes()
        ctx.trainable = [i for i, shard in enumerate(unit.shards) if shard.requires_grad]
        ctx.mark_non_differentiable(*(w for i, w in enumerate(wholes) if i not in ctx.trainable))
        ctx.set_materialize_grads(False)
        return (*wholes, *tensors[len(wholes) :])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        backward: _Backward = ctx.backward_of_call
        unit, count = backward.unit, len(backward.unit.shards)
        backward.begin()
        backward.end()
        if ctx.trainable:
            unit.reduce([unit.shards[i] for i in ctx.trainable], [grads[i] for i in ctx.trainable])
        return (None, *[None] * count, *grads[count:])
