"""The parts that clauses share where they are written as scenarios."""

from __future__ import annotations

from typing import Any

from fsdp_conformance.suites.scenarios import (
    Accumulate,
    Action,
    Node,
    Scenario,
    Step,
)

UNIT = Node(unit=True)
TRAIN = (Accumulate(), Step(), Accumulate(), Step())


def over(child: Node, *steps: Action, **options: Any) -> Scenario:
    """A scenario whose root has a layer of its own and one child."""
    return Scenario(model=Node(children=(child,)), steps=steps, **options)
