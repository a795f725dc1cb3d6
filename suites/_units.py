"""Which unit a tensor belongs to, and wrapping by hand."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn

from fsdp_conformance.harness import Refused, Sharded, Situation, World

T = TypeVar("T")


def inside(name: str, path: str) -> bool:
    """Whether a tensor or module lies at or below `path`. The root's path is empty."""
    return not path or f"{name}.".startswith(f"{path}.")


def owner(name: str, units: Iterable[str]) -> str:
    """The innermost of `units` around a tensor or module, or else the root."""
    return max((unit for unit in units if inside(name, unit)), key=len, default="")


def owned(named: Mapping[str, T], unit: str, units: Sequence[str]) -> dict[str, T]:
    """The entries of `named` that `unit` manages itself."""
    return {name: value for name, value in named.items() if owner(name, units) == unit}


@contextmanager
def may_refuse_policy(world: World, absent: type[nn.Module]) -> Iterator[None]:
    """Let a refusal of a policy for a class that the model lacks end the block: an error in the
    adapter's words or, if it has none, one that names the class."""
    __tracebackhide__ = True
    with world.may_refuse(Situation.UNMATCHED_POLICY):
        try:
            yield
        except Exception as raised:
            worded = Situation.UNMATCHED_POLICY in world.adapter.wording
            ours = isinstance(raised, AssertionError | Refused)
            if worded or ours or absent.__name__ not in str(raised):
                raise


def is_unit(sharded: Sharded, path: str) -> bool:
    try:
        sharded.local_parameters(path)
    except KeyError:
        return False
    return True


def wrap_inner(world: World, model: nn.Module, units: Iterable[str], **arguments: Any) -> None:
    """Make each of `units` a unit, innermost first, and leave the root plain."""
    for path in sorted(units, key=len, reverse=True):
        model.set_submodule(path, world.wrap(model.get_submodule(path), **arguments))


def wrap_all(world: World, model: nn.Module, units: Iterable[str], **arguments: Any) -> nn.Module:
    """Wrap `units` and then the root, all with the same arguments."""
    wrap_inner(world, model, units, **arguments)
    return world.wrap(model, **arguments)
