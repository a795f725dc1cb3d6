"""Ways to hand tensors to a unit, and to see that what arrives is still of the same kind."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fsdp_conformance.harness import Capability, Precision, Trial, World
from fsdp_conformance.models.flows import Packing
from fsdp_conformance.models.scripted import Caller, Script
from fsdp_conformance.suites._cases import LOW, cases
from fsdp_conformance.suites._training import train_by


@dataclass(frozen=True)
class Feeding:
    """How the inputs reach the root."""

    needs: tuple[Capability, ...] = ()
    precision: Precision | None = None
    feed: Callable[[Tensor], Tensor] = lambda tensor: tensor

    def trial(self, world: World, *scripts: Script) -> Trial:
        """Of a `Caller`."""
        world.require(*self.needs)
        recipe = world.recipe(lambda: Caller(*scripts), Caller.UNITS, precision=self.precision)
        trial = world.trial(recipe)
        trial.feed = self.feed
        return trial


MOVED = Feeding((Capability.MOVES_INPUTS,), feed=Tensor.cpu)
each_feeding = cases(
    "feeding",
    plain=Feeding(),
    bf16=Feeding((Capability.MIXED_PRECISION,), LOW),
    cast=Feeding((Capability.MIXED_PRECISION, Capability.CASTS_INPUTS), LOW, Tensor.float),
    moved=MOVED,
)


def train_packed(world: World, packing: Packing, feeding: Feeding) -> None:
    """The caller, the root and both units pass two tensors on in the same way."""
    __tracebackhide__ = True

    def unit(module: Any, packed: Any) -> Any:
        first, second = packing.unpack(packed)
        return packing.pack(module.layer(second), module.layer(first))

    def root(module: Any, packed: Any) -> Any:
        return unit(module, module.b(packed=module.a(unit(module, packed))))

    def call(model: Script, first: Tensor, second: Tensor) -> Any:
        return list(packing.unpack(model(packing.pack(first, second))))

    trial = feeding.trial(world, root, unit)
    train_by(trial, lambda: trial.call(call, *trial.batch(), *trial.batch()))


def _checked(pack: Callable[[Tensor, Tensor], Any], unpack: Callable[[Any], Any]) -> Packing:
    def checking(packed: Any) -> Any:
        kind = type(pack(torch.ones(3, 5), torch.ones(3, 5)))
        if type(packed) is not kind:
            raise AssertionError(f"a {kind.__name__} has become a {type(packed).__name__}")
        return unpack(packed)

    return Packing(pack, checking)


class Pair(NamedTuple):
    first: Tensor
    second: Tensor


class Output(OrderedDict[str, Tensor]):
    """As the results of transformers' models are, but unknown to torch's pytrees."""


class Batch(dict[str, Tensor]):
    """A dict of the user's own."""


@dataclass(frozen=True)
class Frozen:
    first: Tensor
    second: Tensor
    rows: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", len(self.first))


_VALUES: tuple[object, ...] = (
    None,
    3,
    0.1,
    True,
    "text",
    b"bytes",
    torch.float64,
    len,
    slice(1),
    range(2),
    (),
    [],
    {},
)


def _with_values(first: Tensor, second: Tensor) -> Any:
    whole = torch.tensor(2**40 + 1).to(first.device)
    turn = torch.tensor([1j]).to(first.device)
    return [first, *_VALUES, whole > 0, whole, turn, first.new_empty(0), second]


def _without_values(packed: Any) -> Any:
    first, *found, second = packed
    for got, expected in zip(found, _with_values(first, second)[1:-1], strict=True):
        if (type(got), repr(got)) != (type(expected), repr(expected)):
            raise AssertionError(f"{expected!r} has become {got!r}")
    return first, second


def _without_size(packed: Any) -> Any:
    if not isinstance(packed[2], torch.Size):
        raise AssertionError(f"a Size has become a {type(packed[2]).__name__}")
    return packed[:2]


def _by_keys(packed: Any) -> Any:
    return packed["first"], packed["second"]


CONTAINERS = {
    "named_tuple": _checked(Pair, tuple),
    "ordered_dict": _checked(lambda a, b: OrderedDict(first=a, second=b), _by_keys),
    "other_values": Packing(_with_values, _without_values),
    "repeated": Packing(lambda a, b: (a, b, a), lambda each: ((each[0] + each[2]) / 2, each[1])),
    "strided": Packing(lambda a, b: (a.T, b.expand(2, -1, -1)), lambda p: (p[0].T, p[1][1])),
}
CLASSES = {
    "model_output": _checked(lambda a, b: Output(first=a, second=b), _by_keys),
    "own_dict": _checked(lambda a, b: Batch(first=a, second=b), _by_keys),
    "default_dict": _checked(lambda a, b: defaultdict(list, first=a, second=b), _by_keys),
    "size": Packing(lambda a, b: (a, b, a.shape), _without_size),
    "frozen_dataclass": _checked(Frozen, lambda each: (each.first, each.second)),
    "packed_sequence": _checked(
        lambda a, b: PackedSequence(torch.cat([a, b]), torch.tensor([3, 3])),
        lambda each: each.data.chunk(2),
    ),
}
