"""A scenario as text: JSON for the ranks, and Python for people."""

from __future__ import annotations

import json
import re
from dataclasses import fields, is_dataclass
from typing import Any

from fsdp_conformance.models.trees import Node
from fsdp_conformance.suites.scenarios.language import Action, Scenario

_KINDS = {kind.__name__: kind for kind in (Scenario, Node, *Action.__args__)}
_WIDTH = 88
_TEST = """\
from fsdp_conformance.harness import world_size
from fsdp_conformance.suites.scenarios import {names}, play


@world_size({size})
def test_scenario(fsdp_world, tmp_path):
    scenario = {scenario}
    play(scenario, fsdp_world, tmp_path)
"""


def _given(value: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    held = vars(value)
    return {each.name: held[each.name] for each in fields(value) if held[each.name] != each.default}


def encode(scenario: Scenario) -> str:
    return json.dumps(scenario, default=lambda each: {"is": type(each).__name__, **_given(each)})


def decode(text: str) -> Scenario:
    def build(given: dict[str, Any]) -> object:
        kind = _KINDS[given.pop("is")]
        return kind(**{k: tuple(v) if isinstance(v, list) else v for k, v in given.items()})

    scenario: Scenario = json.loads(text, object_hook=build)
    return scenario


def as_python(value: Any, indent: str = "") -> str:
    inner = indent + "    "
    if is_dataclass(value):
        start = type(value).__name__
        parts = [f"{name}={as_python(each, inner)}" for name, each in _given(value).items()]
    elif isinstance(value, tuple):
        start, parts = "", [as_python(each, inner) for each in value]
    else:
        return json.dumps(value) if isinstance(value, str) else repr(value)
    line = f"{start}({', '.join(parts)}{',' * (not start and len(parts) == 1)})"
    if "\n" not in line and len(inner + line) <= _WIDTH:
        return line
    return "".join([f"{start}(\n", *(f"{inner}{part},\n" for part in parts), f"{indent})"])


def as_test(scenario: Scenario, world_size: int) -> str:
    source = as_python(scenario, "    ")
    names = ", ".join(sorted(set(re.findall(r"(\w+)\(", source))))
    return _TEST.format(names=names, size=world_size, scenario=source)
