"""A scenario as text: JSON for the ranks, and Python for people."""

from __future__ import annotations

import json
import re
from dataclasses import is_dataclass
from typing import Any

import msgspec

from fsdp_conformance.suites.scenarios.language import Scenario, non_defaults

_WIDTH = 88
_TEST = """\
from fsdp_conformance.harness import world_size
from fsdp_conformance.suites.scenarios import {names}, play


@world_size({size})
def test_scenario(fsdp_world, tmp_path):
    scenario = {scenario}
    play(scenario, fsdp_world, tmp_path)
"""


def encode(scenario: Scenario) -> str:
    return msgspec.json.encode(scenario).decode()


def decode(text: str) -> Scenario:
    return msgspec.json.decode(text, type=Scenario)


def as_python(value: Any, indent: str = "") -> str:
    inner = indent + "    "
    if is_dataclass(value) or isinstance(value, msgspec.Struct):
        start = type(value).__name__
        parts = [f"{name}={as_python(each, inner)}" for name, each in non_defaults(value).items()]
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
