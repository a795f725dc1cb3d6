"""The scenarios that are one change simpler than a given one, the boldest changes first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from msgspec import NODEFAULT, structs

from fsdp_conformance.models.trees import Node
from fsdp_conformance.suites.scenarios.language import (
    Accumulate,
    Action,
    Evaluate,
    Forward,
    Scenario,
    defaults,
    non_defaults,
)


def simpler(scenario: Scenario) -> Iterator[Scenario]:
    """Some of their steps may no longer make sense."""
    steps = scenario.steps
    size = len(steps)
    while size := size // 2:
        for start in reversed(range(0, len(steps), size)):
            yield replace(scenario, steps=steps[:start] + steps[start + size :])
    for model in _smaller(scenario.model):
        yield _with_model(scenario, model)
    yield from _plainer(scenario)
    for index, action in enumerate(steps):
        whole: list[Action] = []
        if isinstance(action, Forward):
            whole = [Accumulate(skip=action.skip), Evaluate()]
        for other in (*whole, *_plainer(action)):
            yield replace(scenario, steps=(*steps[:index], other, *steps[index + 1 :]))
    for index in range(len(steps) - 1):
        yield replace(scenario, steps=steps[:index] + steps[index + 2 :])


def _plainer(value: Any) -> Iterator[Any]:
    """With one field at its default."""
    changed = non_defaults(value)
    for name in changed:
        if defaults(value)[name] is not NODEFAULT:
            yield type(value)(**{key: each for key, each in changed.items() if key != name})


def _smaller(node: Node) -> Iterator[Node]:
    for index, child in enumerate(node.children):
        before, after = node.children[:index], node.children[index + 1 :]
        yield replace(node, children=before + after)
        if child.children:
            yield replace(node, children=before + child.children + after)
        for smaller in _smaller(child):
            yield replace(node, children=(*before, smaller, *after))
    yield from _plainer(node)


def _with_model(scenario: Scenario, model: Node) -> Scenario:
    """Steps go on naming the nodes that have moved."""
    places = {id(node): path for path, node in model.walk()}
    moved = {path: places.get(id(node), path) for path, node in scenario.model.walk()}

    def follow(action: Action) -> Action:
        paths: Any = {
            k: moved[v] for k, v in structs.asdict(action).items() if k in ("unit", "skip")
        }
        return structs.replace(action, **paths)

    return replace(scenario, model=model, steps=tuple(map(follow, scenario.steps)))
