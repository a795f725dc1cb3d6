"""What a scenario can say. The defaults are the simplest values, which shrinking aims for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from msgspec import Struct
from msgspec.inspect import type_info

from fsdp_conformance.harness import Capability, Options, Precision, Prefetch, Strategy
from fsdp_conformance.models.trees import Node

PRECISIONS = {
    "fp32": None,
    "bf16": Precision(param=torch.bfloat16),
    "bf16+fp32": Precision(param=torch.bfloat16, reduce=torch.float32),
}


class _Tagged(Struct, frozen=True, tag=True):
    """A step, which JSON tells from the others by the name of its class."""


class Accumulate(_Tagged, frozen=True):
    """A forward and its backward."""

    sync: bool = True
    """If false, both run under `no_sync`."""
    skip: str = ""
    """The path of a module that the forward leaves out."""


class Forward(_Tagged, frozen=True):
    """A forward that waits for a `Backward`. Whatever changes the model first abandons it."""

    skip: str = ""


class Backward(_Tagged, frozen=True):
    """One backward over all waiting forwards, or over the oldest alone."""

    oldest: bool = False


class Evaluate(_Tagged, frozen=True):
    """A forward in evaluation mode, without gradients."""

    inference: bool = False
    """Under `torch.inference_mode`, and not `no_grad`."""


class Step(_Tagged, frozen=True):
    """The optimizer's step, and then `zero_grad`."""

    set_to_none: bool = True


class Discard(_Tagged, frozen=True):
    """`zero_grad` without a step."""


class Clip(_Tagged, frozen=True):
    norm: Literal["2", "1", "inf"] = "2"


class Halve(_Tagged, frozen=True):
    """The optimizer's rate, as a scheduler would; or gradients or weights, in place."""

    what: Literal["rate", "gradients", "weights"] = "rate"


class Move(_Tagged, frozen=True):
    """The model goes to the CPU and comes back."""


class Freeze(_Tagged, frozen=True):
    unit: str
    thaw: bool = False


class Summon(_Tagged, frozen=True):
    """Read the whole parameters and, with `edit`, change them and write them back."""

    unit: str = ""
    recurse: bool = True
    edit: bool = False


class Save(_Tagged, frozen=True):
    """The model's state dict; that and the optimizer's; or a sharded checkpoint of both."""

    kind: Literal["model", "whole", "sharded"] = "model"


class Load(_Tagged, frozen=True):
    """Load what was last saved: into this model, or into a fresh one that takes its place."""

    fresh: bool = False


Action = (
    Accumulate | Forward | Backward | Evaluate | Step | Discard | Clip | Freeze | Summon | Save
    | Load | Halve | Move
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Scenario:
    model: Node = field(default=Node())
    width: int = 3
    input_grad: bool = False
    optimizer: Literal["sgd", "momentum", "adam", "adamw", "fused", "rmsprop"] = "sgd"
    """The last but one is AdamW in its fused implementation."""
    strategy: Literal["full", "grad-op", "none"] = "full"
    prefetch: Literal["default", "off", "backward", "forward"] = "default"
    precision: Literal["fp32", "bf16", "bf16+fp32"] = "fp32"
    """What is computed in and, after a plus, what gradients are reduced in."""
    offload: bool = False
    replicas: int | None = None
    tuning: int | None = None
    """The number of one of the adapter's tunings, counted round those that suit."""
    peek: bool = False
    """Read the state after each step, and not only at the end. That can mend a stale copy."""
    steps: tuple[Action, ...] = ()

    @property
    def units(self) -> list[str]:
        """The paths of the units below the root."""
        return [path for path, node in self.model.walk() if path and node.unit]

    @property
    def options(self) -> dict[str, Any]:
        """The fields of `Options`."""
        return {
            "strategy": Strategy(self.strategy),
            "prefetch": Prefetch(self.prefetch),
            "precision": PRECISIONS[self.precision],
            "cpu_offload": self.offload,
            "replicas": self.replicas,
        }

    @property
    def needs(self) -> tuple[Capability, ...]:
        """For its options."""
        return tuple(Options(**self.options).needs())

    @property
    def casts(self) -> bool:
        """Whether the whole parameters differ from their shards in dtype or device."""
        return self.offload or self.precision != "fp32"


def defaults(value: object) -> Mapping[str, object]:
    """Those of a scenario, a node or a step, by field. `NODEFAULT` stands for none."""
    return _DEFAULTS[type(value)]


def non_defaults(value: object) -> dict[str, object]:
    held = {name: getattr(value, name) for name in defaults(value)}
    return {name: each for name, each in held.items() if each != defaults(value)[name]}


_DEFAULTS = {
    kind: {each.name: each.default for each in getattr(type_info(kind), "fields", ())}
    for kind in (Scenario, Node, *Action.__args__)
}
