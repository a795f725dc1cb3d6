"""Scenarios that nobody wrote down."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fsdp_conformance.harness import Conditions, Level, World, clause, searching
from fsdp_conformance.suites.scenarios import play, shrinking, texts
from fsdp_conformance.suites.scenarios.confining import confine

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


class Scenarios:
    def examples(self, conditions: Conditions) -> SearchStrategy[str]:
        # Only here, so that the ranks never import Hypothesis.
        from fsdp_conformance.suites.scenarios.drawing import scenarios

        return scenarios(conditions).map(texts.encode)

    def simpler(self, example: str, conditions: Conditions) -> Iterable[str]:
        for scenario in shrinking.simpler(texts.decode(example)):
            yield texts.encode(confine(scenario, conditions))

    def avoided(self, conditions: Conditions) -> list[str]:
        return conditions.steering

    def as_test(self, example: str, world_size: int) -> str:
        return texts.as_test(texts.decode(example), world_size)


@clause("generated.scenarios", Level.RECOMMENDED)
@searching(Scenarios(), examples=40, avoids_features=True)
def test_scenarios(fsdp_world: World, fsdp_example: str, tmp_path: Path) -> None:
    """For any model tree, wrapping and options, and after each of any sequence of steps (forward,
    backward, accumulate, evaluate, freeze, summon, edit, move, clip, schedule, step, save and
    load), outputs, gradients and state should be the reference's.

    Scenarios are drawn from a fixed seed, within the declared capabilities. They leave out what a
    known deviation from another clause already covers, and the report lists those features."""
    play(texts.decode(fsdp_example), fsdp_world, tmp_path)
