"""What a test must offer to be searched."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import pytest

from fsdp_conformance.harness.adapter.capabilities import Capability

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


@dataclass(frozen=True)
class Conditions:
    """What the examples must keep to."""

    capabilities: frozenset[Capability]
    """Those that the adapter declares, and that the device can serve."""
    world_size: int
    deviating: frozenset[str] = frozenset()
    """The clauses with a known deviation, whose faults are not to be found again."""


class Space(Protocol):
    """The examples of one test. Each is text, so that every rank gets the very same."""

    def examples(self, conditions: Conditions) -> SearchStrategy[str]: ...

    def simpler(self, example: str, conditions: Conditions) -> Iterable[str]:
        """The examples that are one change simpler."""

    def avoided(self, conditions: Conditions) -> list[str]:
        """The deviating clauses that the examples steer around."""

    def as_test(self, example: str, world_size: int) -> str:
        """A file of Python that plays this example alone."""


def searching(space: Space, examples: int) -> pytest.MarkDecorator:
    """Run a test on this many examples, which it takes as the fixture `fsdp_example`."""
    return pytest.mark.fsdp_search(space=space, examples=examples)
