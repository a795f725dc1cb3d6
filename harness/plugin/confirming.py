"""Try a new failure on fresh ranks. If it passes there, look for the case that it depends on."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.plugin.basics import BASICS
from fsdp_conformance.harness.plugin.case import Case
from fsdp_conformance.harness.plugin.dispatch import Dispatcher
from fsdp_conformance.harness.spec.clauses import is_built_in
from fsdp_conformance.harness.spec.effects import Effect
from fsdp_conformance.harness.spec.status import FAULTS, Alone, Status

_SEARCH_SECONDS = 300
"""After so much time spent on earlier cases, a run only tries those that it has found."""


@dataclass(frozen=True)
class _Failure:
    clause: str
    symptom: tuple[Effect | None, str]
    departures: frozenset[str]

    def stands_for(self, other: _Failure) -> bool:
        """Whether both will most likely end up in one finding. Fresh ranks are dear on GPUs."""
        if self.clause in BASICS and not self.departures:
            return True
        narrower = bool(self.departures) and self.departures <= other.departures
        return self.symptom == other.symptom and (narrower or self.clause == other.clause)


class Confirmer:
    """Every case goes through it, so that it knows what the present ranks have run."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._history: list[Case] = []
        self._confirmed: list[_Failure] = []
        self._culprits: list[Case] = []
        self._searched = 0.0

    def run(self, case: Case) -> Outcome:
        starts = self._dispatcher.starts
        outcome = self._dispatcher.run(case)
        if self._dispatcher.starts != starts:
            self._history.clear()
        if outcome.status != Status.NOT_RUN:
            self._history.append(case)
        return outcome

    def confirm(self, case: Case, outcome: Outcome) -> Outcome:
        """For the case that has just failed. Its status stands, whatever is found.

        A user's own tests run only once."""
        if not (case.clause and is_built_in(case.test)) or case.get_closest_marker("fsdp_search"):
            return outcome
        departures = frozenset([*outcome.circumstances, *case.needs])
        failure = _Failure(case.clause.id, (outcome.effect, outcome.site), departures)
        earlier = [each for each in self._history[:-1] if is_built_in(each.test)]
        if self._history != [case]:
            if any(each.stands_for(failure) for each in self._confirmed):
                return outcome
            again = self._after([], case)
            if again == Status.PASSED:
                return _passes_alone(outcome, self._culprit(earlier, case))
            if again not in FAULTS:
                return outcome
        self._confirmed.append(failure)
        return replace(outcome, alone=Alone.FAILS)

    def _after(self, earlier: Sequence[Case], case: Case) -> Status:
        self._dispatcher.release()
        return [self.run(each).status for each in (*earlier, case)][-1]

    def _culprit(self, earlier: Sequence[Case], case: Case) -> Case | None:
        for suspect in self._culprits:
            if self._after([suspect], case) in FAULTS:
                return suspect
        while earlier and self._searched < _SEARCH_SECONDS:
            started, half = time.monotonic(), (len(earlier) + 1) // 2
            fails = self._after(earlier[:half], case) in FAULTS
            self._searched += time.monotonic() - started
            if fails and half == 1:
                self._culprits.append(earlier[0])
                return earlier[0]
            earlier = earlier[:half] if fails else earlier[half:]
        return None


def _passes_alone(outcome: Outcome, culprit: Case | None) -> Outcome:
    name = culprit.case_id if culprit else ""
    advice = (
        f"It fails after {name}, so something is kept from one model to the next."
        if culprit
        else "No single earlier case was found to cause this. It may depend on timing."
    )
    details = f"This case passes alone, on fresh ranks. {advice}\n\n{outcome.details}"
    return replace(outcome, details=details, alone=Alone.PASSES, depends_on=name)
