"""The unsharded model, trained data-parallel by the plainest means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fsdp_conformance.harness.adapter.recipe import Precision, Recipe
from fsdp_conformance.harness.probes.structures import map_tensors
from fsdp_conformance.harness.spec.circumstances import Circumstance
from fsdp_conformance.harness.testing.joined_norm import Total, join_batch_norms
from fsdp_conformance.harness.testing.tolerance import magnitude


def under(name: str, paths: Sequence[str]) -> bool:
    """Whether a parameter or module lies at or below one of `paths`."""
    return any(name == path or name.startswith(f"{path}.") for path in paths)


def _note_call(calls: list[int], module: nn.Module, _: object) -> None:
    if torch.is_grad_enabled():
        calls.append(id(module))


class ReferenceModel:
    """One rank's copy of the plain model, with master weights apart from those that compute.

    The *reference* is one in float64 on the CPU. The *baseline* is one on the device, in the
    dtypes under test; its distance from the reference is what rounding alone explains.
    """

    def __init__(
        self, recipe: Recipe, total: Total, local: Sequence[str], *, float64: bool, sums: bool
    ) -> None:
        self._sums = sums
        self._float64 = float64
        self._precision = (None if float64 else recipe.options.precision) or Precision()
        self.device = torch.device("cpu") if float64 else recipe.device
        self.model = recipe.model().to(self.device)
        if float64:
            self.model.double()
        join_batch_norms(self.model, total)
        self._working = dict(self.model.named_parameters())
        self.masters = {
            name: nn.Parameter(weight.detach().clone(), weight.requires_grad)
            for name, weight in self._working.items()
        }
        groups = {name: recipe.reduction_group(name) for name in self.masters}
        self._managed = {
            name: tuple(dist.get_process_group_ranks(group))
            for name, group in groups.items()
            if group and not under(name, local) and (group is recipe.group or group.size() > 1)
        }
        """The ranks over which each gradient is averaged. The others may differ by rank."""
        self.terms = dict.fromkeys(self.masters, 0.0)
        """The size of what was summed into each gradient, over ranks and backward passes."""
        self._calls: list[int] = []
        """The modules that have recorded a graph since the last backward."""
        for module in self.model.modules() if float64 else ():
            if next(module.parameters(recurse=False), None) is not None:
                module.register_forward_pre_hook(partial(_note_call, self._calls))
        self._recipe = recipe
        self.reset_optimizer()
        self._lower_precision()

    def reset_optimizer(self) -> None:
        named = self.masters.items()
        self.optimizer = self._recipe.build_optimizer(named) if named else None

    def _lower_precision(self) -> None:
        for path, module in self.model.named_modules():
            if isinstance(module, _BatchNorm) or self._recipe.ignores(path):
                continue
            for weight in module.parameters(recurse=False):
                if weight.is_floating_point():
                    weight.data = weight.data.to(self._precision.param or weight.dtype)
            for buffer in module.buffers(recurse=False):
                if buffer.is_floating_point():
                    buffer.data = buffer.data.to(self._precision.buffer or buffer.dtype)

    def place(self, inputs: Any) -> Any:
        """Copies of `inputs` that this model can compute with."""

        def copy(tensor: Tensor) -> Tensor:
            dtype = torch.float64 if self._float64 and tensor.is_floating_point() else None
            placed = tensor.detach().to(self.device, dtype, copy=True)
            return placed.requires_grad_(tensor.requires_grad)

        return map_tensors(inputs, copy)

    def backward(self, loss: Tensor) -> dict[Circumstance, bool]:
        """Run a backward, and say what it was like."""
        reused = len(set(self._calls)) < len(self._calls)
        self._calls.clear()
        loss.backward()
        recomputed = bool(self._calls)
        self._calls.clear()
        unused = any(each.requires_grad and each.grad is None for each in self._working.values())
        return {
            Circumstance.REUSE: reused,
            Circumstance.RECOMPUTATION: recomputed,
            Circumstance.UNUSED: unused,
        }

    def local_grads(self) -> Tensor:
        """The managed gradients of the last backward as one vector, after flags and sizes."""
        weights = [self._working[name] for name in self._managed]
        pieces = [torch.tensor([float(weight.grad is not None) for weight in weights])]
        grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in weights]
        grads = [grad.to(self._precision.reduce or grad.dtype).flatten().cpu() for grad in grads]
        pieces += [torch.tensor([magnitude(grad) for grad in grads]), *grads]
        return torch.cat([piece.double() for piece in pieces])

    def accumulate(self, by_rank: Tensor) -> None:
        """Add the gradients to the masters. `by_rank` has the `local_grads` of the whole world."""
        sizes = [self._working[name].numel() for name in self._managed]
        reduced = {}
        for ranks in set(self._managed.values()):
            divisor = self._recipe.options.gradient_divisor or (1 if self._sums else len(ranks))
            joined = by_rank[list(ranks)].sum(0) / divisor
            used, magnitudes, *pieces = joined.split([len(sizes), len(sizes), *sizes])
            reduced[ranks] = list(zip(used.tolist(), magnitudes.tolist(), pieces, strict=True))
        terms = {}
        grads = {name: weight.grad for name, weight in self._working.items()}
        for index, (name, ranks) in enumerate(self._managed.items()):
            is_used, terms[name], piece = reduced[ranks][index]
            dtype = self._precision.reduce or self._working[name].dtype
            grads[name] = piece.to(dtype) if is_used else None
        for name, grad in grads.items():
            master = self.masters[name]
            self._working[name].grad = None
            if grad is not None:
                self.terms[name] += terms[name] if name in terms else magnitude(grad)
                grad = grad.to(master.device, master.dtype, copy=True).view_as(master)
                master.grad = grad if master.grad is None else master.grad + grad

    def clip(self, max_norm: float, norm_type: float) -> Tensor:
        norm: Tensor = nn.utils.clip_grad_norm_(self.masters.values(), max_norm, norm_type)
        shrunk = min(1.0, max_norm / float(norm)) if norm else 1.0
        self.terms = {name: size * shrunk for name, size in self.terms.items()}
        return norm

    def step(self) -> None:
        if self.optimizer:
            self.optimizer.step()
        self._refresh()

    def zero_grad(self, set_to_none: bool) -> None:
        if self.optimizer:
            self.optimizer.zero_grad(set_to_none=set_to_none)
        self.terms = dict.fromkeys(self.terms, 0.0)

    def load(self, values: Mapping[str, Tensor]) -> None:
        """Overwrite these entries of `state`."""
        state = self.state()
        for name, value in values.items():
            state[name].copy_(value.detach())
        self._refresh()

    def _refresh(self) -> None:
        for name, weight in self._working.items():
            weight.data.copy_(self.masters[name].detach())

    def state(self) -> dict[str, Tensor]:
        """Like the model's `state_dict`, with the master weights; nothing is copied."""
        masters = {id(weight): self.masters[name] for name, weight in self._working.items()}
        return {
            name: masters.get(id(value), value).detach()
            for name, value in self.model.state_dict(keep_vars=True).items()
        }

    def grads(self) -> dict[str, Tensor]:
        """Each parameter's gradient; zeros where there is none."""
        return {
            name: torch.zeros_like(master) if master.grad is None else master.grad
            for name, master in self.masters.items()
        }
