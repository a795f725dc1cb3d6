"""Watch what a module really computes with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fsdp_conformance.harness.probes.structures import named_tensors
from fsdp_conformance.harness.probes.tensors import has_storage
from fsdp_conformance.harness.spec.effects import Effect, with_effect


@dataclass(frozen=True)
class Seen:
    """A tensor as it was inside a forward."""

    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    copy: Tensor | None = None
    """Stays on the tensor's device: a copy to the host would wait for it, and hide races."""

    @property
    def value(self) -> Tensor:
        if self.copy is None:
            raise RuntimeError("the probe was not asked to keep values")
        return self.copy


_probed: WeakSet[nn.Module] = WeakSet()


def probe_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Put a function that takes notes in the place of a plain module's `forward`.

    A compiler would trace it with the model, so the case is `not-run` if that is compiled."""
    module.forward = forward
    _probed.add(module)


def is_probed(model: nn.Module) -> bool:
    return any(module in _probed for module in model.modules())


class ForwardProbe:
    """Records, from inside one module's `forward`, its own parameters, buffers and inputs.

    Attach it to the plain module, before the library gets it. It fails a forward whose parameters
    are sharded or freed, which could otherwise crash the rank.
    """

    def __init__(self, module: nn.Module, *, values: bool = False) -> None:
        self.calls = 0
        self.parameters: dict[str, Seen] = {}
        self.buffers: dict[str, Seen] = {}
        self.inputs: list[Seen] = []
        self._shapes = {name: p.shape for name, p in module.named_parameters(recurse=False)}
        self._used: dict[str, Tensor] = {}
        buffers = [name for name, _ in module.named_buffers(recurse=False)]
        plain = module.forward

        def see(name: str, tensor: Tensor) -> Seen:
            if not has_storage(tensor):
                freed = f"{type(module).__name__}.{name} is freed during forward"
                raise with_effect(Effect.CRASH, AssertionError(freed))
            copy = tensor.detach().clone() if values else None
            return Seen(tensor.dtype, tensor.device, tensor.shape, copy)

        def forward(*args: Any, **kwargs: Any) -> Any:
            self.calls += 1
            self._used = {name: getattr(module, name) for name in self._shapes}
            if cut := [name for name, p in self._used.items() if p.shape != self._shapes[name]]:
                sharded = f"{type(module).__name__}.{cut[0]} is sharded during forward"
                raise with_effect(Effect.EXCEPTION, AssertionError(sharded))
            self.parameters = {name: see(name, value) for name, value in self._used.items()}
            self.buffers = {name: see(name, getattr(module, name)) for name in buffers}
            self.inputs = [see(*each) for each in named_tensors((args, kwargs), "input").items()]
            return plain(*args, **kwargs)

        probe_forward(module, forward)

    @property
    def gathered(self) -> bool:
        """Whether any parameter that the last forward used is still whole and in memory."""
        return any(
            value.numel() == self._shapes[name].numel() and has_storage(value)
            for name, value in self._used.items()
        )
