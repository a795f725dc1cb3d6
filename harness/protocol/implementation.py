"""The library under test, as its adapter describes it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta


@dataclass(frozen=True)
class Implementation:
    """The library under test."""

    name: str
    version: str
    adapter: Annotated[str, Meta(description="As given to `--fsdp-impl`.")]
    capabilities: Annotated[list[str], Meta(description="All that the adapter declares.")]
    undeclared: list[str]
    shims: list[str]
    cuda_on_sim: Annotated[
        bool, Meta(description="The library's calls to CUDA were pointed at the simulator.")
    ] = False
    traits: Annotated[
        list[str], Meta(description="Those of `capabilities` that promise one way of behaving.")
    ] = field(default_factory=list)
    waivers: Annotated[
        list[str], Meta(description="Those of `capabilities` that loosen a bound.")
    ] = field(default_factory=list)
    gradient_reduction: Annotated[str, Meta(description="`mean` or `sum`.")] = "mean"
    options: Annotated[
        dict[str, str], Meta(description="Each setting that `--fsdp-option` can change, as it was.")
    ] = field(default_factory=dict)
    changed_options: Annotated[
        list[str], Meta(description="Those of `options` that were not the adapter's defaults.")
    ] = field(default_factory=list)

    def _changes(self) -> str:
        changed = [f"{key}={self.options.get(key)}" for key in self.changed_options]
        return f" ({', '.join(changed)})" * bool(changed)

    @property
    def label(self) -> str:
        return self.name + self._changes()

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}{self._changes()}"
