"""Watch the tensors that the optimizer really steps, whichever the library has put into it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_conformance.harness import OptimizerFactory, Sharded, ShardedModule, World, assert_close
from fsdp_conformance.suites._bounds import SHARE_SLACK


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).cpu().flatten().clone()


class StepProbe:
    """An optimizer factory that keeps copies of what this rank held after its latest step.

    It watches the first optimizer that it builds. That is the library's; the reference's follow.
    """

    def __init__(self, factory: OptimizerFactory) -> None:
        self._factory = factory
        self._watching = False
        self._held: dict[str, dict[int, Tensor]] = {}

    def __call__(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        optimizer = self._factory(parameters)
        if not self._watching:
            optimizer.register_step_post_hook(self._record)
            self._watching = True
        return optimizer

    def _record(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                found = {"weight": weight, "grad": weight.grad, **optimizer.state.get(weight, {})}
                for kind, value in found.items():
                    if isinstance(value, Tensor):
                        self._held.setdefault(kind, {})[id(weight)] = _local(value)

    def _take_parts(self) -> dict[str, dict[int, Tensor]]:
        held, self._held = self._held, {}
        assert held, "the optimizer from the recipe's factory was not stepped"
        return held

    def take(self) -> dict[str, Tensor]:
        """One vector each for "weight", "grad" and the keys of the optimizer's state."""
        return {kind: torch.cat(list(parts.values())) for kind, parts in self._take_parts().items()}

    def take_elementwise(self) -> dict[str, Tensor]:
        """The same without the count of steps, and not joined, which would hide a narrow dtype."""
        return {
            f"{kind} of tensor {number}": part
            for kind, parts in self._take_parts().items()
            if kind != "step"
            for number, part in enumerate(parts.values())
        }


class EarlyState:
    """An optimizer factory that tells whether a library has given its optimizer state already."""

    def __init__(self, factory: OptimizerFactory) -> None:
        self._factory = factory
        self._built: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def __call__(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        self._built.add(optimizer := self._factory(parameters))
        return optimizer

    def moments(self) -> int:
        """The most tensors with an entry for each element that it has for any parameter."""
        states = [state for optimizer in self._built for state in optimizer.state.values()]
        held = [
            [v for v in state.values() if isinstance(v, Tensor) and v.dim()] for state in states
        ]
        return max(map(len, held), default=0)


def same_optimizer_state(first: Sharded, second: Sharded) -> bool:
    """Whether both are seen to hold the very same on this rank, without asking the library."""
    if not (isinstance(first, ShardedModule) and isinstance(second, ShardedModule)):
        return False
    ours, theirs = (_own_state(each.optimizer) for each in (first, second))
    return ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)


def _own_state(optimizer: torch.optim.Optimizer) -> dict[tuple[int, str], Tensor]:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return {
        (number, key): _local(torch.as_tensor(value)).double()
        for number, weight in enumerate(weights)
        for key, value in optimizer.state.get(weight, {}).items()
        if isinstance(value, Tensor | int | float)
    }


def assert_shared_out(world: World, mine: Tensor | None, total: int, what: str) -> Tensor:
    """Collective: no rank holds much more than its share of `total` elements. Returns them all."""
    __tracebackhide__ = True
    ranks = world.gather(torch.empty(0) if mine is None else mine)
    sizes = [len(each) for each in ranks]
    if max(sizes) > SHARE_SLACK * total / world.size or sum(sizes) < total:
        raise AssertionError(f"the ranks must divide {total} elements of {what}, but hold {sizes}")
    return torch.cat(ranks)


def assert_each_once(held: Tensor, whole: Mapping[str, Tensor], what: str) -> None:
    """Zeros aside, which may be padding, `held` has the values of `whole` in any order."""
    __tracebackhide__ = True
    values = torch.cat([each.flatten() for each in whole.values()])
    found, expected = (each[each != 0].sort().values for each in (held, values))
    assert_close(found, expected, f"the ranks must hold each element of {what} once")
