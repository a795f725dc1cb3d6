"""Drive a library and the reference side by side, and compare them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_conformance.harness.adapter.base import Sharded
from fsdp_conformance.harness.adapter.capabilities import Capability
from fsdp_conformance.harness.adapter.derived_grads import GradsFromStep
from fsdp_conformance.harness.adapter.recipe import Precision, Recipe
from fsdp_conformance.harness.probes.model import ModelProbe
from fsdp_conformance.harness.probes.structures import map_tensors, named_tensors
from fsdp_conformance.harness.signals import Refused
from fsdp_conformance.harness.spec.circumstances import Circumstance
from fsdp_conformance.harness.testing.compare import assert_same_tensors, difference, precondition
from fsdp_conformance.harness.testing.gates import Gates
from fsdp_conformance.harness.testing.reference import ReferenceModel
from fsdp_conformance.harness.testing.tolerance import SINGLE, magnitude, tolerances


def default_loss(output: Any) -> Tensor:
    """A squared error against a fixed wave, so that each element has a gradient of its own."""
    terms = []
    for value in named_tensors(output, "").values():
        if value.is_floating_point():
            value = value.to(torch.promote_types(value.dtype, torch.float32)).flatten()
            target = torch.arange(len(value), dtype=torch.float32).cos().to(value)
            terms.append((value - target).square().mean())
    return sum(terms[1:], terms[0])


@dataclass(frozen=True)
class Pass:
    """One forward. Each field has the library's, the reference's and the baseline's, in order."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]


class Trial:
    """A sharded model beside its float64 reference. Every method is collective."""

    def __init__(
        self,
        world: Gates,
        recipe: Recipe,
        sharded: Sharded,
        probe: ModelProbe,
        local: Sequence[str] = (),
        exact: bool = False,
    ) -> None:
        """Judge `sharded` against `recipe.model()`, whose `local` paths stay per rank."""
        self.sharded = sharded
        self.probe = probe
        """Looks into the model that the library was given."""
        self.model = probe.modules[""]
        self.feed: Callable[[Tensor], Tensor] = lambda tensor: tensor
        """Changes each input on its way to the library, once it has its device and dtype."""
        self.frozen_dtypes = True
        """Whether frozen parameters must keep their dtype in the state, as trainable ones must."""
        self._exact = exact
        self.recipe = recipe
        self._world = world
        self._members = dist.get_process_group_ranks(recipe.group)
        sums = world.adapter.gradient_reduction == "sum"
        self.loss_factor = 0.5 ** (recipe.group.size() - 1).bit_length() if sums else 1.0
        """`backward` multiplies each loss by this. For a library that sums gradients it is the
        power of two that keeps their sum about as large as a mean, and rounds nothing."""
        self.reference = ReferenceModel(recipe, self._total, local, float64=True, sums=sums)
        self.baseline = ReferenceModel(recipe, self._total, local, float64=False, sums=sums)
        """The plain model on the device, in the dtypes under test."""
        self._models = (self.reference, self.baseline)
        self._precision = precision = recipe.options.precision or Precision()
        dtypes = (precision.param, precision.reduce, precision.buffer, torch.float32)
        self._eps = max(torch.finfo(dtype).eps for dtype in dtypes if dtype)
        self._start = {name: value.clone() for name, value in self.reference.state().items()}
        self._travel: dict[str, float] = {}
        """How far each weight would have moved, had no gradients or steps cancelled."""
        self._batches = 0
        self._steps = 0
        self._note = world.observations.note
        if self.reference.optimizer:
            world.observations.note_optimizer(self.reference.optimizer)

    @property
    def twin(self) -> ReferenceModel:
        """The earlier name of `baseline`."""
        return self.baseline

    def _total(self, value: Tensor) -> Tensor:
        return self._world.stack(value)[self._members].sum(0).to(value.device)

    def batch(self) -> tuple[Any, ...]:
        """This rank's next batch, from the model's own `batch(generator)`."""
        self._batches += 1
        model: Any = self.reference.model
        coordinate = None if self.recipe.mesh is None else self.recipe.group.rank()
        return tuple(model.batch(self._world.generator(self._batches, coordinate)))

    def forward(self, *args: Any, **kwargs: Any) -> Pass:
        """Call the models, on the next batch unless given CPU inputs, and compare the outputs."""
        __tracebackhide__ = True
        return self.call_each(self._forwards(), *args, **kwargs)

    def call(self, use: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Pass:
        """Like `forward`, but the outputs are those of `use(model, *inputs)`."""
        __tracebackhide__ = True
        return self.call_each([partial(use, each) for each in self._forwards()], *args, **kwargs)

    def call_method(self, path: str, /, *args: Any, **kwargs: Any) -> Pass:
        """Like `forward`, through one of the recipe's `methods`."""
        __tracebackhide__ = True
        plain = [attrgetter(path)(each.model) for each in self._models]
        return self.call_each([partial(self.sharded.call_method, path), *plain], *args, **kwargs)

    def _forwards(self) -> list[Callable[..., Any]]:
        return [self.sharded.forward, self.reference.model, self.baseline.model]

    def call_each(self, calls: Sequence[Callable[..., Any]], /, *args: Any, **kwargs: Any) -> Pass:
        """Like `forward`, with a function for each of the library, the reference and baseline."""
        __tracebackhide__ = True
        self._forbid_early_step()
        self._note({Circumstance.EVALUATION: not torch.is_grad_enabled()})
        given = map_tensors((args or (() if kwargs else self.batch()), kwargs), self._lower)
        inputs = [model.place(given) for model in (self.baseline, *self._models)]
        fed = [map_tensors(inputs[0], self.feed), *inputs[1:]]
        outputs = [call(*a, **k) for call, (a, k) in zip(calls, fed, strict=True)]
        self.check(outputs, "output")
        return Pass(inputs, outputs)

    def _lower(self, tensor: Tensor) -> Tensor:
        return (
            tensor.to(self._precision.param or tensor.dtype)
            if tensor.is_floating_point()
            else tensor
        )

    def backward(self, *passes: Pass, loss: Callable[[Any], Tensor] = default_loss) -> None:
        """Run one backward over the summed losses of `passes`, and compare input gradients."""
        __tracebackhide__ = True
        self._forbid_early_step()
        losses = [
            torch.stack([loss(each.outputs[side]) for each in passes]).sum() for side in range(3)
        ]
        if self.loss_factor != 1:
            losses = [each * self.loss_factor for each in losses]
        self._note({Circumstance.ACCUMULATION: any(self.reference.terms.values())})
        self._note(self.reference.backward(losses[1]))
        self.sharded.backward(losses[0])
        losses[2].backward()
        of_inputs = [
            [map_tensors(inputs, lambda tensor: tensor.grad) for inputs in each.inputs]
            for each in passes
        ]
        expected = named_tensors([grads[1] for grads in of_inputs], "").values()
        largest = self._reduce(max(map(magnitude, expected), default=0.0))
        for actual, *plain in of_inputs:
            values = [self._unscaled(actual), *plain]
            self._check(values, "input gradient", on_any_rank=largest)

    def backward_reference(self, losses: Sequence[Tensor]) -> None:
        """The plain models' backward alone, from a loss of each, for a library that has run its
        own."""
        self._note(self.reference.backward(losses[0]))
        losses[1].backward()
        self._reduce(0.0)

    def _reduce(self, figure: float) -> float:
        """Average the plain models' gradients. The same exchange finds the largest `figure`."""
        first = torch.tensor([figure], dtype=torch.float64)
        local = torch.stack([torch.cat([first, model.local_grads()]) for model in self._models])
        stacked = self._world.stack(local)
        for model, by_rank in zip(self._models, stacked[..., 1:].unbind(1), strict=True):
            model.accumulate(by_rank)
        return float(stacked[..., 0].max())

    def _unscaled(self, grads: Any) -> Any:
        if not self.recipe.options.loss_scale:
            return grads
        return map_tensors(grads, lambda grad: grad.cpu().double() / self.sharded.loss_scale())

    def step(self) -> None:
        self.sharded.step()
        self.step_reference()

    def step_reference(self) -> None:
        """The plain models' step alone, for a library that has taken its own."""
        before = {name: each.detach().clone() for name, each in self.reference.masters.items()}
        for model in self._models:
            model.step()
        grads = self.reference.grads()
        for name, scale in self._gradient_scales().items():
            size = magnitude(grads[name])
            moved = magnitude(self.reference.masters[name].detach() - before[name])
            self._travel[name] = self._travel.get(name, 0.0) + moved * (scale / size if size else 1)
        self._steps += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._forbid_early_step()
        self.sharded.zero_grad(set_to_none)
        self.zero_reference(set_to_none)

    def zero_reference(self, set_to_none: bool = True) -> None:
        """The plain models' `zero_grad` alone."""
        for model in self._models:
            model.zero_grad(set_to_none)

    def clip(self, max_norm: float, norm_type: float) -> float:
        """Clip the gradients, compare the library's norm, and return the right one."""
        __tracebackhide__ = True
        self._world.require(Capability.CLIP)
        norm = self.sharded.clip_grad_norm(max_norm, norm_type)
        norms = [model.clip(max_norm, norm_type) for model in self._models]
        self.check([norm, *norms], "gradient norm")
        return float(norms[0])

    def no_sync(self) -> AbstractContextManager[object]:
        """The library's `no_sync`. The sum that is expected in the end stays the same."""
        self._world.require(Capability.NO_SYNC)
        return self.sharded.no_sync()

    def set_trainable(self, unit: str, trainable: bool) -> None:
        self._world.require(Capability.FREEZE_LATER)
        self._note({Circumstance.FROZEN: not trainable})
        self.sharded.set_trainable(unit, trainable)
        for model in self._models:
            model.model.get_submodule(unit).requires_grad_(trainable)

    def rebuild_optimizer(self) -> None:
        self._world.require(Capability.LATE_OPTIMIZER)
        self.sharded.rebuild_optimizer()
        self.adopt(self.sharded)

    @contextmanager
    def autocast(self, dtype: torch.dtype) -> Iterator[None]:
        """`torch.autocast`, which leaves float64 alone. Tolerances then allow for `dtype`."""
        self._world.require(Capability.AUTOCAST)
        self.computes_in(dtype)
        with torch.autocast(self.recipe.device.type, dtype):
            yield

    def computes_in(self, dtype: torch.dtype) -> None:
        """Say that the model or its optimizer uses a dtype that the recipe does not name."""
        self._eps = max(self._eps, torch.finfo(dtype).eps)

    def set_mode(self, training: bool) -> None:
        self.sharded.train(training)
        for model in self._models:
            model.model.train(training)

    def train(self, steps: int = 3) -> None:
        """Take whole steps, comparing outputs and gradients in each, and the state at the end.

        The state is not read in between: reading it could refresh a library's stale copy.
        """
        __tracebackhide__ = True
        for _ in range(steps):
            self.backward(self.forward())
            self.finish_step()
        self.check_state()

    def finish_step(self) -> None:
        """After a backward: compare the gradients, step, and forget them."""
        __tracebackhide__ = True
        self.check_grads()
        self.step()
        self.zero_grad()

    def adopt(self, sharded: Sharded) -> None:
        """Go on with another library object over the same weights, and with a new optimizer."""
        self.sharded = sharded
        for model in self._models:
            model.reset_optimizer()

    def expect(self, values: Mapping[str, Tensor]) -> None:
        """Overwrite parts of the expected state, to mirror an edit made through the library."""
        for model in self._models:
            model.load(values)
        state = self.reference.state()
        self._start.update({name: state[name].clone() for name in values})
        self._travel.update(dict.fromkeys(values, 0.0))

    def realign(self) -> None:
        """Compare the state, and go on from the library's own.

        In low precision, weights that differ by a rounding are cast differently, and in a deep
        model that error grows from step to step. After this the next step is judged by itself.
        """
        __tracebackhide__ = True
        self.expect(self.check_state())

    def check(self, values: Sequence[Any], what: str) -> None:
        """Compare the tensors in the library's, the reference's and the baseline's `values`."""
        __tracebackhide__ = True
        self._check(values, what)

    def _check(self, values: Sequence[Any], what: str, on_any_rank: float = 0.0) -> None:
        __tracebackhide__ = True
        actual, reference, baseline = (named_tensors(value, what) for value in values)
        scales = {name: magnitude(value.double()) for name, value in reference.items()}
        self._compare(
            actual, reference, self._allowed(reference, baseline, scales, on_any_rank), what
        )

    def check_grads(self, grads: Mapping[str, Tensor] | None = None) -> None:
        """Compare the library's `full_grads`, or `grads`. A missing one counts as zeros."""
        __tracebackhide__ = True
        derived = self.sharded if isinstance(self.sharded, GradsFromStep) else None
        if derived and derived.rate is None:
            return
        reference, state = self.reference.grads(), self.reference.state()
        allowed = self._allowed(reference, self.baseline.grads(), self._gradient_scales())
        if derived and derived.rate:
            for name in allowed:
                allowed[name] += 2 * SINGLE * magnitude(state[name]) / derived.rate
        actual = {name: torch.zeros(grad.shape) for name, grad in reference.items()}
        found = self.sharded.full_grads() if grads is None else dict(grads)
        for name, grad in self._unscaled(found).items():
            if name in reference or name not in state:
                actual[name] = grad
        try:
            self._compare(actual, reference, allowed, "gradients")
        except AssertionError as error:
            if absent := [
                name for name in reference if name not in found and reference[name].any()
            ]:
                error.add_note(f"There is no gradient at all for {', '.join(absent[:4])}.")
            raise

    def _gradient_scales(self) -> dict[str, float]:
        scales = self.reference.terms
        # A gradient that cancels to nothing still carries the rounding of its larger terms.
        floor = 0.01 * max(scales.values(), default=0.0)
        return {name: scale and max(scale, floor) for name, scale in scales.items()}

    def check_state(self, actual: Mapping[str, Tensor] | None = None) -> Mapping[str, Tensor]:
        """Compare and return weights and buffers: the library's `full_state`, or `actual`."""
        __tracebackhide__ = True
        reference, baseline = self.reference.state(), self.baseline.state()
        start = self._start
        moved = {
            name: max(magnitude(value - start[name]), self._travel.get(name, 0.0))
            for name, value in reference.items()
            if value.is_floating_point()
        }
        actual = self.sharded.full_state() if actual is None else actual
        self._compare(actual, reference, self._allowed(reference, baseline, moved), "state")
        for name, master in self.baseline.masters.items():
            is_checked = name in actual and (self.frozen_dtypes or master.requires_grad)
            if is_checked and actual[name].dtype != master.dtype:
                raise AssertionError(f"state: {name} is {actual[name].dtype}, not {master.dtype}")
        return actual

    def _allowed(
        self,
        reference: Mapping[str, Tensor],
        baseline: Mapping[str, Tensor],
        scales: Mapping[str, float],
        on_any_rank: float = 0.0,
    ) -> dict[str, float]:
        if not self._exact:
            return tolerances(reference, baseline, scales, self._eps, on_any_rank)
        for name, value in reference.items():
            precondition(
                not difference(baseline[name], value), f"{name} is computed without rounding"
            )
        return dict.fromkeys(reference, 0.0)

    def _compare(
        self,
        actual: Mapping[str, Any],
        reference: Mapping[str, Tensor],
        allowed: Mapping[str, float],
        what: str,
    ) -> None:
        __tracebackhide__ = True
        when = f"after {self._steps} step{'' if self._steps == 1 else 's'}"
        assert_same_tensors(actual, reference, f"wrong {what} {when}", allowed)

    def _forbid_early_step(self) -> None:
        if isinstance(self.sharded, GradsFromStep) and self.sharded.stepped_early:
            raise Refused("gradients are derived from a step, so they can be read only before one")
