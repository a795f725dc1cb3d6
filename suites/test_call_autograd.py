"""call: autograd's modes, hooks and other ways to differentiate."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, graph
from torch.utils import checkpoint as recomputing

from fsdp_conformance.harness import Capability, Level, Pass, Profile, World, clause, default_loss
from fsdp_conformance.models.scripted import Caller, Script, chain
from fsdp_conformance.suites._cases import Arguments, cases, each_casting, each_storage
from fsdp_conformance.suites._training import step_by, train_by


@clause("call.inference_mode", Level.RECOMMENDED, since="0.2.1")
@each_storage
@cases("steps", first=0, later=1)
def test_inference_mode(fsdp_world: World, steps: int, options: Arguments) -> None:
    """An evaluation under `torch.inference_mode`, before the first step or between two, should use
    the current weights and leave the model fit to train."""
    trial = fsdp_world.trial(fsdp_world.recipe(Caller, Caller.UNITS, **options))

    for count in (steps, 1):
        for _ in range(count):
            step_by(trial, trial.forward)
        with torch.inference_mode():
            trial.forward(trial.batch()[0].detach())
    train_by(trial, trial.forward, 1)


def _without_gradients(module: Any, x: Tensor, first: bool) -> Any:
    """As with self-conditioning, or a target that a model computes for itself."""
    y = x if first else chain(module, x)
    with torch.no_grad():
        guess = module.a(y)
    return (chain(module, x) if first else y) + guess / 2


def _detaching(module: Any, x: Tensor) -> Any:
    y = module.layer(x)
    return module.b(module.a(y).detach()) + y


@clause("call.stopped_gradients", Level.OPTIONAL, profile=Profile.IRREGULAR, since="0.2.1")
@each_casting
@cases(
    "root",
    no_grad_first=partial(_without_gradients, first=True),
    no_grad_last=partial(_without_gradients, first=False),
    detached=_detaching,
)
def test_stopped_gradients(fsdp_world: World, root: Script, options: Arguments) -> None:
    """Within one forward, a unit must be callable both with and without gradients, in either order,
    and its output may be detached."""
    trial = fsdp_world.trial(fsdp_world.recipe(lambda: Caller(root), Caller.UNITS, **options))
    train_by(trial, trial.forward)


class _Product(torch.autograd.Function):
    """A fused kernel, which keeps the weight for its own backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return grads[0] @ weight, grads[0].T @ x


def _fused(module: Any, x: Tensor) -> Any:
    product: Script = _Product.apply
    return (product(x, module.weight) + module.bias).tanh()


def _under(context: Callable[[], AbstractContextManager[object]]) -> Script:
    def root(module: Any, x: Tensor) -> Any:
        with context():
            return chain(module, x)

    return root


def _selective(module: Any, x: Tensor) -> Any:
    kept = [torch.ops.aten.addmm.default]
    contexts = partial(recomputing.create_selective_checkpoint_contexts, kept)
    return recomputing.checkpoint(module.layer, x, use_reentrant=False, context_fn=contexts)


def _hooked(module: Any, x: Tensor) -> Any:
    for each in (module.layer, module.a, module.b):
        (x := each(x)).register_hook(lambda grad: grad * -0.5)
    return x


@clause("call.autograd_hooks", Level.OPTIONAL, since="0.2.1")
@each_casting
@cases(
    "scripts",
    own_function=(chain, _fused),
    saved_on_cpu=(_under(graph.save_on_cpu),),
    saved_as_they_are=(_under(lambda: graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)),),
    selective_checkpoint=(chain, _selective),
    tensor_hooks=(_hooked,),
)
def test_autograd_hooks(fsdp_world: World, scripts: tuple[Script], options: Arguments) -> None:
    """An autograd function that saves a weight, hooks on saved tensors, selective checkpointing and
    hooks that change a unit's output gradient must all act as they do on the plain model."""
    trial = fsdp_world.trial(fsdp_world.recipe(lambda: Caller(*scripts), Caller.UNITS, **options))
    train_by(trial, trial.forward)


def _penalised(model: Script, x: Tensor) -> Any:
    output = model(x)
    return output, torch.autograd.grad(output.sum(), x, create_graph=True)


def _with_tangent(model: Script, x: Tensor) -> Any:
    with forward_ad.dual_level():
        output, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.detach().cos())))
    return output, tangent.detach()


@clause("call.other_derivatives", Level.RECOMMENDED, profile=Profile.IRREGULAR, since="0.2.1")
@cases("call", gradient_penalty=_penalised, forward_mode=_with_tangent)
def test_other_derivatives(fsdp_world: World, call: Script) -> None:
    """A loss should be able to hold the gradient for the input, as a gradient penalty does, or a
    derivative that is taken in forward mode."""
    trial = fsdp_world.trial(fsdp_world.recipe(Caller, Caller.UNITS))
    train_by(trial, lambda: trial.call(call))


@clause("call.retained_graph", Level.RECOMMENDED, needs=[Capability.ROOT_MODULE], since="0.2.1")
@each_casting
def test_retained_graph(fsdp_world: World, options: Arguments) -> None:
    """Two backward passes over one forward, the first with `retain_graph`, should give the sum of
    their gradients."""
    trial = fsdp_world.trial(fsdp_world.recipe(Caller, Caller.UNITS, **options))

    def forward_and_first_backward() -> Pass:
        done = trial.forward()
        library, *plain = done.outputs
        (default_loss(library) * trial.loss_factor).backward(retain_graph=True)
        # The plain models take both in the second.
        for output in plain:
            output.register_hook(lambda grad: 2 * grad)
        return done

    train_by(trial, forward_and_first_backward)
