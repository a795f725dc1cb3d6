"""The capabilities that a case asks for, as far as its parameters tell before it runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from fsdp_conformance.harness.adapter.capabilities import Capability
from fsdp_conformance.harness.adapter.parallelism import Pipeline, TensorParallel
from fsdp_conformance.harness.adapter.recipe import (
    Compile,
    Options,
    Policy,
    Precision,
    Prefetch,
    Strategy,
    SummonRequest,
)

_NAMED = {"offload": Capability.CPU_OFFLOAD, "replicas": Capability.HYBRID}


def asked_by(parameters: Mapping[str, Any]) -> set[Capability]:
    named = {each for name, each in _NAMED.items() if parameters.get(name)}
    return named.union(*map(_asked_by, parameters.values()))


def _asked_by(value: Any) -> set[Capability]:
    if isinstance(value, Capability):
        return {value}
    if isinstance(value, Strategy):
        return Options(strategy=value).needs()
    if isinstance(value, Prefetch):
        return Options(prefetch=value).needs()
    if isinstance(value, Precision | Compile | Pipeline | TensorParallel):
        return value.needs()
    if isinstance(value, Policy):
        return {value.capability}
    if isinstance(value, tuple):
        return set().union(*map(_asked_by, value))
    for kind in (Options, SummonRequest) if isinstance(value, Mapping) and value else ():
        if set(value) <= {each.name for each in fields(kind)}:
            return kind(**value).needs()
    needs = getattr(value, "needs", None)
    return _asked_by(needs) if isinstance(needs, tuple) else set()
