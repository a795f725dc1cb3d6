"""Look into a model under its original names, whatever a library has wrapped around its parts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fsdp_conformance.harness.probes.forward import ForwardProbe, Seen


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class ModelProbe:
    """Remembers a plain model's modules, and where their tensors are. Make it before sharding."""

    def __init__(self, model: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = dict(model.named_modules())
        self.forwards: dict[str, ForwardProbe] = {}
        """After `watch`, a probe on the root and on each module that has tensors of its own."""
        self._parameters = [name for name, _ in model.named_parameters()]
        self._buffers = [name for name, _ in model.named_buffers()]

    def watch(self, *, values: bool = True) -> None:
        """Record what forward computes with from now on. Call it before sharding."""
        owners = {"", *(name.rpartition(".")[0] for name in self._parameters + self._buffers)}
        self.forwards = {
            path: ForwardProbe(module, values=values)
            for path, module in self.modules.items()
            if path in owners
        }

    def parameters(self) -> dict[str, Tensor]:
        """What the modules hold now. Only ignored and summoned ones are sure to be usable."""
        return self._read(self._parameters)

    def buffers(self) -> dict[str, Tensor]:
        """What the modules hold now, including buffers that a state dict leaves out."""
        return self._read(self._buffers)

    def used_parameters(self) -> dict[str, Seen]:
        """The parameters as the last forward saw them."""
        return {
            _join(path, name): seen
            for path, probe in self.forwards.items()
            for name, seen in probe.parameters.items()
        }

    def used_buffers(self) -> dict[str, Seen]:
        """The buffers as the last forward saw them."""
        return {
            _join(path, name): seen
            for path, probe in self.forwards.items()
            for name, seen in probe.buffers.items()
        }

    def gathered(self) -> set[str]:
        """The modules whose parameters are still in memory as their last forward saw them."""
        return {path for path, probe in self.forwards.items() if probe.gathered}

    def _read(self, names: Iterable[str]) -> dict[str, Any]:
        places = {name: name.rpartition(".") for name in names}
        return {
            name: getattr(self.modules[path], leaf, None)
            for name, (path, _, leaf) in places.items()
        }
