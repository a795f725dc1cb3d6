"""Ask for a compiled model, and see that it is one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.harness import Compile, NotRun, World, precondition

_INDUCTOR = "inductor"


def _says_if_compiled(x: Tensor) -> Tensor:
    return x + torch.compiler.is_compiling()


def require_compiler(world: World, plan: Compile) -> None:
    """Collective: end the case as `not-run` if no plain function compiles here."""
    world.require(*plan.needs())
    try:
        compiled = torch.compile(_says_if_compiled, backend=plan.backend)
        problem = "" if compiled(torch.zeros(8, device=world.device)).all() else "it is turned off"
    except Exception as error:
        problem = str(error).strip().partition("\n")[0] or repr(error)
    for first in filter(None, world.gather(problem)):
        raise NotRun(f"torch.compile with {plan.backend} does not work here: {first}")
    if plan.backend == _INDUCTOR:
        _inductor_metrics().reset()


def _inductor_metrics() -> Any:
    from torch._inductor import metrics

    return metrics


def assert_compiled(plan: Compile, layers: Iterable[tuple[str, nn.Module]]) -> None:
    """No layer that `plan` covers has ever run as plain Python. The first is the root's. Inductor,
    if asked for, has made or loaded kernels since `require_compiler`."""
    __tracebackhide__ = True
    covered = {
        at: each
        for at, each in layers
        if hasattr(each, "eager_calls") and (plan.whole or at != "0")
    }
    precondition(bool(covered), "the model has layers that count their calls")
    if eager := [at for at, each in covered.items() if each.eager_calls]:
        raise AssertionError(f"the layers {eager} ran without being compiled")
    if plan.backend == _INDUCTOR and not _inductor_metrics().generated_kernel_count:
        raise AssertionError("inductor was asked for, and the model has none of its kernels")


@contextmanager
def without_recompiling() -> Iterator[None]:
    """The block must make do with the graphs that there are."""
    __tracebackhide__ = True
    from torch._dynamo.utils import counters, guard_failures

    before = counters["stats"]["unique_graphs"]
    guard_failures.clear()
    yield
    if more := counters["stats"]["unique_graphs"] - before:
        guards = [str(each) for found in guard_failures.values() for each in found]
        cause = f", since this no longer held: {guards[0].strip()}" if guards else ""
        raise AssertionError(f"in steady state, {more} more graphs were compiled{cause}")
