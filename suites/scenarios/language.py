"""What a scenario can say. The defaults are the simplest values, which shrinking aims for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from fsdp_conformance.models.trees import Node


@dataclass(frozen=True)
class Accumulate:
    """A forward and its backward."""

    sync: bool = True
    """If false, both run under `no_sync`."""
    skip: str = ""
    """The path of a module that the forward leaves out."""


@dataclass(frozen=True)
class Forward:
    """A forward that waits for a `Backward`. Whatever changes the model first abandons it."""

    skip: str = ""


@dataclass(frozen=True)
class Backward:
    """One backward over all waiting forwards, or over the oldest alone."""

    oldest: bool = False


@dataclass(frozen=True)
class Evaluate:
    """A forward in evaluation mode, without gradients."""


@dataclass(frozen=True)
class Step:
    """The optimizer's step, and then `zero_grad`."""

    set_to_none: bool = True


@dataclass(frozen=True)
class Discard:
    """`zero_grad` without a step."""


@dataclass(frozen=True)
class Clip:
    norm: Literal["2", "1", "inf"] = "2"


@dataclass(frozen=True)
class Freeze:
    unit: str
    thaw: bool = False


@dataclass(frozen=True)
class Summon:
    """Read the whole parameters and, with `edit`, change them and write them back."""

    unit: str = ""
    recurse: bool = True
    edit: bool = False


@dataclass(frozen=True)
class Save:
    """The model's state dict; that and the optimizer's; or a sharded checkpoint of both."""

    kind: Literal["model", "whole", "sharded"] = "model"


@dataclass(frozen=True)
class Load:
    """Load what was last saved: into this model, or into a fresh one that takes its place."""

    fresh: bool = False


Action = (
    Accumulate | Forward | Backward | Evaluate | Step | Discard | Clip | Freeze | Summon | Save
    | Load
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Scenario:
    model: Node = field(default=Node())
    width: int = 3
    input_grad: bool = False
    optimizer: Literal["sgd", "momentum", "adam", "adamw"] = "sgd"
    strategy: Literal["full", "grad-op", "none"] = "full"
    prefetch: Literal["default", "off", "backward", "forward"] = "default"
    precision: Literal["fp32", "bf16", "bf16+fp32"] = "fp32"
    """What is computed in and, after a plus, what gradients are reduced in."""
    offload: bool = False
    replicas: int | None = None
    peek: bool = False
    """Read the state after each step, and not only at the end. That can mend a stale copy."""
    steps: tuple[Action, ...] = ()

    @property
    def units(self) -> list[str]:
        """The paths of the units below the root."""
        return [path for path, node in self.model.walk() if path and node.unit]

    @property
    def casts(self) -> bool:
        """Whether the whole parameters differ from their shards in dtype or device."""
        return self.offload or self.precision != "fp32"
