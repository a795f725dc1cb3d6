"""What a test must offer to be searched."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import pytest

from fsdp_conformance.harness.adapter.capabilities import Capability
from fsdp_conformance.harness.report.deviations import Deviation, matches_case
from fsdp_conformance.harness.search.defaults import AVOIDED_BY_DEFAULT
from fsdp_conformance.harness.spec.clauses import catalogue
from fsdp_conformance.harness.spec.scenario_features import ScenarioFeature
from fsdp_conformance.harness.spec.versions import LATEST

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
    avoid: frozenset[ScenarioFeature] = frozenset()
    """What known deviations name in `avoid`. Their clauses are not in `deviating`."""
    spec: str = LATEST
    """An earlier specification keeps its own examples."""

    @cached_property
    def avoided(self) -> frozenset[ScenarioFeature]:
        """All that scenarios must leave out."""
        return self.avoid.union(*(AVOIDED_BY_DEFAULT[name] for name in self._defaults))

    @property
    def steering(self) -> list[str]:
        """The same as the deviations say it: by clause, case or feature."""
        return sorted([*self._defaults, *map(str, self.avoid)])

    @property
    def _defaults(self) -> list[str]:
        return list(filter(self.deviates, AVOIDED_BY_DEFAULT))

    def deviates(self, name: str) -> bool:
        """Whether a known deviation covers this case, or any case of this clause."""
        clause = name.partition("[")[0]
        globs = [glob for glob in self.deviating_cases if glob.startswith(f"{clause}[")]
        covered = name == clause or not globs or any(matches_case(name, glob) for glob in globs)
        return clause in self.deviating and covered


def conditions_for(
    capabilities: frozenset[Capability], size: int, deviations: Iterable[Deviation]
) -> Conditions:
    entries = [entry for entry in deviations if entry.holds_at(size)]
    silent = [entry for entry in entries if entry.avoid is None]
    clauses = [each.id for each in catalogue()]
    deviating = frozenset(
        clause
        for entry in silent
        for glob in (*entry.clause, *entry.case)
        for clause in fnmatch.filter(clauses, glob.partition("[")[0])
    )
    cases = frozenset(glob for entry in silent for glob in entry.case)
    avoid = frozenset(feature for entry in entries for feature in entry.avoid or ())
    return Conditions(capabilities, size, deviating, cases, avoid)


class Space(Protocol):
    """The examples of one test. Each is text, so that every rank gets the very same."""

    def examples(self, conditions: Conditions) -> SearchStrategy[str]: ...

    def simpler(self, example: str, conditions: Conditions) -> Iterable[str]:
        """The examples that are one change simpler."""

    def avoided(self, conditions: Conditions) -> list[str]:
        """The deviating clauses that the examples steer around."""

    def as_test(self, example: str, world_size: int) -> str:
        """A file of Python that plays this example alone."""


def searching(
    space: Space, examples: int, *, avoids_features: bool = False
) -> pytest.MarkDecorator:
    """Run a test on this many examples, which it takes as the fixture `fsdp_example`.

    With `avoids_features` the space keeps to `Conditions.avoided`, and the report says so.
    """
    return pytest.mark.fsdp_search(space=space, examples=examples, avoids_features=avoids_features)
