"""What a test must offer to be searched."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import pytest

from fsdp_conformance.harness.adapter.capabilities import Capability
from fsdp_conformance.harness.report.deviations import matches_case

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
    deviating_cases: frozenset[str] = frozenset()
    """The patterns by which known deviations name single cases."""

    def deviates(self, name: str) -> bool:
        """Whether a known deviation covers this case, or any case of this clause."""
        clause = name.partition("[")[0]
        globs = [glob for glob in self.deviating_cases if glob.startswith(f"{clause}[")]
        covered = name == clause or not globs or any(matches_case(name, glob) for glob in globs)
        return clause in self.deviating and covered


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
