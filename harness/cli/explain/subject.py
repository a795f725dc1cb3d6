"""The user's model: building it, calling it, and looking it over."""

from __future__ import annotations

import contextlib
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness.adapter.loading import import_source
from fsdp_conformance.harness.adapter.recipe import ClassPolicy, Policy, SizePolicy
from fsdp_conformance.harness.cli.explain.data import Request, Survey, in_bytes
from fsdp_conformance.harness.probes.structures import map_tensors, named_tensors
from fsdp_conformance.harness.signals import HarnessError
from fsdp_conformance.harness.testing.world import World

_HOST_BYTES = 64
"""For each element on each rank, at most: the float64 model, its gradients and the library's."""
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _default_loss(output: Any) -> Tensor:
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    floats = [each for each in named_tensors(output, "").values() if each.is_floating_point()]
    value = own if isinstance(own, Tensor) else next(iter(floats), None)
    if value is None:
        raise HarnessError("the model returns no floating-point tensor to take a loss from")
    value = value.to(torch.promote_types(value.dtype, torch.float32))
    return value.square().mean() if value.dim() else value


@dataclass
class Subject:
    model: nn.Module
    batch: Any
    loss: Callable[[Any], Tensor] = _default_loss

    @classmethod
    def build(cls, request: Request, world: World, device: torch.device | None = None) -> Subject:
        source, _, name = request.factory.rpartition(":")
        try:
            factory = getattr(import_source(source), name)
            takes_device = "device" in inspect.signature(factory).parameters
            arguments = {"device": device or world.device} if takes_device else {}
            made = world.seeded(lambda: factory(**arguments))()
        except (Exception, SystemExit) as error:
            problem = f"{type(error).__name__}: {error}"
            raise HarnessError(f"the factory {request.factory} failed: {problem}") from error
        if not (isinstance(made, tuple) and len(made) in (2, 3) and isinstance(made[0], nn.Module)):
            raise HarnessError(
                f"the factory {request.factory} must return (model, batch) or "
                f"(model, batch, loss), not {type(made).__name__}"
            )
        return cls(*made)

    def inputs(self, device: torch.device, dtype: torch.dtype | None) -> Callable[[Any], Tensor]:
        """A function that calls a model on the batch, placed and cast, and gives the loss."""
        batch = dict(self.batch) if isinstance(self.batch, Mapping) else self.batch
        batch = map_tensors(batch, lambda x: x.to(device, dtype if x.is_floating_point() else None))
        args = () if isinstance(batch, dict) else batch if isinstance(batch, tuple) else (batch,)
        kwargs, loss = batch if isinstance(batch, dict) else {}, self.loss
        return lambda model: loss(model(*args, **kwargs))

    def units(self, request: Request, world: World) -> tuple[str, ...] | Policy:
        """The library's own policy where it has one, and else the paths that it would choose."""
        names, modules = request.wrap_classes, self.model.modules()
        classes = tuple({type(each): None for each in modules if type(each).__name__ in names})
        policy = SizePolicy(request.wrap_size) if request.wrap_size else ClassPolicy(classes)
        paths = self._paths(request)
        return policy if paths and world.supports(policy.capability) else paths

    def _paths(self, request: Request) -> tuple[str, ...]:
        chosen: list[str] = []

        def visit(path: str, module: nn.Module) -> int:
            """The elements at or below a module that are in no unit."""
            left = sum(each.numel() for each in module.parameters(recurse=False))
            left += sum(visit(f"{path}.{name}", child) for name, child in module.named_children())
            callable_ = not isinstance(module, nn.ModuleList | nn.ModuleDict)
            large = request.wrap_size and left >= request.wrap_size and callable_
            if path and left and (large or type(module).__name__ in request.wrap_classes):
                chosen.append(path[1:])
                return 0
            return left

        visit("", self.model)
        return tuple(chosen)

    def survey(self, request: Request) -> Survey:
        dtypes: Counter[torch.dtype] = Counter()
        for weight in self.model.parameters():
            dtypes[weight.dtype] += weight.nbytes
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise HarnessError("the model has no parameter that requires a gradient")
        sizes = defaultdict(list)
        for module in list(self.model.modules())[1:]:
            sizes[type(module)].append(sum(each.nbytes for each in module.parameters()))
        ranked = sorted(
            (kind for kind, found in sizes.items() if sum(found) and kind not in _CONTAINERS),
            key=lambda k: (len(sizes[k]) == 1, k.__module__.startswith("torch."), -max(sizes[k])),
        )
        return Survey(
            elements=sum(each.numel() for each in self.model.parameters()),
            nbytes=dtypes.total(),
            dtype=str(dtypes.most_common(1)[0][0]).removeprefix("torch."),
            on_device=any(each.device.type != "cpu" for each in self.model.parameters()),
            classes=sorted({kind.__name__ for kind in sizes}),
            blocks=[
                (k.__name__, len(sizes[k]), sum(sizes[k]) // len(sizes[k])) for k in ranked[:4]
            ],
            units=len(self._paths(request)),
        )


def survey(request: Request, world: World) -> Survey:
    """Look the model over, unless it would not fit. The meta device tells that for free."""
    elements = 0
    with contextlib.suppress(Exception, SystemExit):  # Building says what is wrong.
        import_source(request.factory.rpartition(":")[0])  # Its own tensors must stay real.
    with contextlib.suppress(HarnessError), torch.device("meta"):
        ghost = Subject.build(request, world, torch.device("meta"))
        elements = sum(each.numel() for each in ghost.model.parameters())
    _require_room(elements, request.world_size)
    found = Subject.build(request, world).survey(request)
    _require_room(found.elements, request.world_size)
    return found


def _require_room(elements: int, ranks: int) -> None:
    info = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free, needed = 1024 * int(info["MemAvailable"].split()[0]), _HOST_BYTES * elements * ranks
    if needed > free:
        raise HarnessError(
            f"the model is too large for this machine: {elements:,} parameters on {ranks} ranks "
            f"need about {in_bytes(needed)} of host memory, and {in_bytes(free)} is free. "
            "Have the factory build fewer layers, or use fewer ranks and --project."
        )
