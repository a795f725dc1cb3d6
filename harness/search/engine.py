"""Draw examples with Hypothesis, try each on the ranks, and shrink one that goes wrong."""

from __future__ import annotations

import contextlib
import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from unittest import mock

import pytest

from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.search.space import Conditions, Space
from fsdp_conformance.harness.signals import ErrorKind
from fsdp_conformance.harness.spec.status import FAULTS, IDLE, Status

_BATCH = 500
"""Examples under one seed of a timed search."""
_ILL_CONDITIONED = "the case is too ill-conditioned to judge a library"


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    test: str
    minimal: bool
    """Shrinking ran to its end."""

    @property
    def advice(self) -> str:
        smallest = "A minimal scenario" if self.minimal else "The smallest scenario found in time"
        return f"{smallest}, as a test to paste and run with the same seed:\n\n{self.test}"


@dataclass
class Tally:
    """What a search has seen so far."""

    passed: int = 0
    undecided: Counter[str] = field(default_factory=Counter)
    """Why examples showed nothing: the adapter refused them, or rounding drowned the result."""
    failures: list[Failure] = field(default_factory=list)
    avoided: list[str] = field(default_factory=list)
    """The features that the examples leave out."""
    shrinking: bool = False
    stopped: str = ""
    """The error that ended the search."""

    def __str__(self) -> str:
        counts = f"{self.passed} scenarios passed, {self.undecided.total()} showed nothing"
        return f"{counts}, {len(self.failures)} failure{'s' * (len(self.failures) != 1)} found"


@dataclass(frozen=True)
class Plan:
    """How long to search. By default, for the test's own number of examples."""

    seed: int = 0
    seconds: float | None = None
    most_failures: int = 1
    shrink_seconds: float = 120
    steer: bool = True
    watch: Callable[[Tally], None] = lambda tally: None
    """Called after each example and each failure."""


PLAN: pytest.StashKey[Plan] = pytest.StashKey()


class _Stop(BaseException):
    """Hypothesis would take an `Exception` for a failure."""


class Search:
    def __init__(
        self,
        space: Space,
        conditions: Conditions,
        attempt: Callable[[str], Outcome],
        plan: Plan,
        avoids_features: bool = False,
    ) -> None:
        self._space = space
        unsteered = Conditions(conditions.capabilities, conditions.world_size, spec=conditions.spec)
        self._conditions = conditions if plan.steer else unsteered
        self._attempt = attempt
        self._plan = plan
        self._tally = Tally(avoided=sorted(map(str, self._conditions.avoided)) * avoids_features)
        self._outcomes: dict[str, Outcome] = {}
        self._broken: Outcome | None = None
        self._end = math.inf

    def run(self, examples: int) -> Outcome:
        plan, seeds = self._plan, Random(self._plan.seed)
        with _scratch_home():
            self._batch(_BATCH if plan.seconds else examples, seeds)
            while plan.seconds and time.monotonic() < self._end and not self._is_over():
                self._batch(_BATCH, seeds)
        return replace(self._conclude(), avoided=self._tally.avoided)

    def _is_over(self) -> bool:
        return bool(self._broken) or len(self._tally.failures) >= self._plan.most_failures

    def _batch(self, examples: int, seeds: Random) -> None:
        """Draw until one goes wrong."""
        from hypothesis import Phase, Verbosity, errors, find, settings

        def goes_wrong(example: str) -> bool:
            if example not in self._outcomes and time.monotonic() > self._end:
                raise _Stop
            try:
                return self._goes_wrong(example)
            except (Exception, pytest.fail.Exception) as error:  # As from a plugin's timeout.
                accidents.append(error)
                raise _Stop from None

        accidents: list[BaseException] = []
        options = settings(
            max_examples=examples,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            verbosity=Verbosity.quiet,
        )
        with contextlib.suppress(_Stop, errors.NoSuchExample):
            strategy = self._space.examples(self._conditions)
            self._shrink(find(strategy, goes_wrong, settings=options, random=seeds))
        if accidents:
            raise accidents[0]

    def _shrink(self, example: str) -> None:
        """Hypothesis's shrinker takes hundreds of tries, and here each may cost fresh ranks."""
        tally, deadline = self._tally, time.monotonic() + self._plan.shrink_seconds
        tally.shrinking, minimal, taken = True, False, {example}
        try:
            while not minimal and time.monotonic() < deadline:
                for simpler in self._space.simpler(example, self._conditions):
                    late = time.monotonic() > deadline
                    if late or (simpler not in taken and self._goes_wrong(simpler)):
                        example = example if late else simpler
                        taken.add(example)
                        break
                else:
                    minimal = True
        finally:  # Neither an error nor Ctrl-C may lose what has been found.
            self._keep(example, minimal)

    def _keep(self, example: str, minimal: bool) -> None:
        tally = self._tally
        tally.shrinking = False
        test = self._space.as_test(example, self._conditions.world_size)
        if all(test != each.test for each in tally.failures):
            tally.failures.append(Failure(self._outcomes[example], test, minimal))
            self._plan.watch(tally)

    def _goes_wrong(self, example: str) -> bool:
        # Remembering also keeps a fault that comes and goes from confusing Hypothesis.
        if example not in self._outcomes:
            self._outcomes[example] = outcome = self._attempt(example)
            if self._plan.seconds and len(self._outcomes) == 1:  # Starting up does not count.
                self._end = time.monotonic() + self._plan.seconds
            self._count(example, outcome)
        return self._outcomes[example].status in FAULTS

    def _count(self, example: str, outcome: Outcome) -> None:
        if outcome.status == Status.PASSED:
            self._tally.passed += 1
        elif outcome.status in IDLE:
            self._tally.undecided[outcome.summary] += 1
        elif set(outcome.kinds) == {ErrorKind.ILL_CONDITIONED}:
            self._tally.undecided[_ILL_CONDITIONED] += 1
        elif outcome.status not in FAULTS:
            test = self._space.as_test(example, self._conditions.world_size)
            self._broken = replace(outcome, details=f"{outcome.details}\n\n{test}")
            self._tally.stopped = outcome.summary
            raise _Stop
        self._plan.watch(self._tally)

    def _conclude(self) -> Outcome:
        tally = self._tally
        if self._broken and (self._broken.fatal or not tally.failures):
            return self._broken
        if tally.failures:
            first = tally.failures[0]
            details = f"{first.outcome.details}\n\n{first.advice}".strip()
            if tally.stopped:
                details += f"\n\nAn error then ended the search: {tally.stopped}"
            return replace(first.outcome, details=details)
        if not tally.passed:
            return next(iter(self._outcomes.values()))
        deviations = ", ".join(self._space.avoided(self._conditions))
        return Outcome(
            Status.PASSED, f"{tally}{f'; steered around {deviations}' * bool(deviations)}"
        )


@contextlib.contextmanager
def _scratch_home() -> Iterator[None]:
    """Keep Hypothesis's caches out of the user's folder."""
    from hypothesis import configuration

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(configuration, "__hypothesis_home_directory", Path(folder), create=True),
    ):
        yield
