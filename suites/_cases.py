"""Parameter sets with short ids, and the option combinations that several areas run under."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from fsdp_conformance.harness import Capability, Level, Precision, Strategy, adam, clause, sgd

Arguments = Mapping[str, Any]
"""Keyword arguments: the fields of `Options` or of `Summon`."""
Plan = Callable[[int], Arguments]
"""The fields of a recipe that depend on a stack's depth."""

FP16 = Precision(param=torch.float16, reduce=torch.float16, buffer=torch.float16)
BF16 = Precision(param=torch.bfloat16, reduce=torch.bfloat16, buffer=torch.bfloat16)
LOW, HALF = Precision(torch.bfloat16), Precision(torch.float16)
"""These two leave buffers alone."""
LOW_WIDE = Precision(torch.bfloat16, reduce=torch.float32)
ROOT = [Capability.ROOT_MODULE]
STRATEGIES = {"full": Strategy.FULL, "grad-op": Strategy.GRAD_OP, "no-shard": Strategy.NONE}
OFFLOADS = {"resident": False, "offload": True}


optional = partial(clause, level=Level.OPTIONAL, since="0.2.2")
"""For the clauses of large models, which came in one release."""


def no_plan(depth: int) -> Arguments:
    return {}


def total(output: Tensor) -> Tensor:
    """The loss under which elementwise models compute exactly."""
    return output.to(torch.promote_types(output.dtype, torch.float32)).sum()


def cases(argument: str, **values: object) -> pytest.MarkDecorator:
    """Run a test once for each value of `argument`; the keywords are the ids."""
    ids = [name.replace("_", "-") for name in values]
    return pytest.mark.parametrize(argument, list(values.values()), ids=ids)


def when(capability: Capability, **values: object) -> Callable[..., list[Capability]]:
    """For `uses`: the cases whose parameters have these values use `capability`."""
    return lambda **given: [capability] * all(given[name] == values[name] for name in values)


def dtypes(**given: Any) -> set[Capability]:
    """For `uses`: what the cases' dtypes ask for."""
    param = given.get("param", given.get("dtype"))
    return Precision(param, given.get("reduce"), given.get("buffer")).needs()


each_strategy = cases("strategy", **STRATEGIES)
each_optimizer = cases("optimizer", sgd=sgd, adam=adam)

each_casting = cases("options", plain={}, bf16={"precision": LOW})
each_storage = cases("options", plain={}, bf16={"precision": LOW}, offload={"cpu_offload": True})
"""The ways in which whole parameters differ from their shards: not at all, in dtype, in device."""

each_option = cases(
    "options",
    plain={},
    mixed={"precision": FP16},
    offload={"cpu_offload": True},
    mixed_offload={"precision": FP16, "cpu_offload": True},
    # The other two ask for a buffer dtype, which not every library with mixed precision has.
    mixed_params={"precision": Precision(torch.float16)},
)

each_destination = cases(
    "destination",
    everywhere={},
    rank0={"rank0_only": True},
    tocpu={"offload_to_cpu": True},
    rank0_tocpu={"rank0_only": True, "offload_to_cpu": True},
)
