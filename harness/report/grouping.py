"""Group failures that nobody has recorded, by what they share and the passing cases lack.

This is a guess at their causes. It goes by what the harness saw, and never by a message's words.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import combinations

from fsdp_conformance.harness.report.model import CaseRecord
from fsdp_conformance.harness.spec.circumstances import PHRASES
from fsdp_conformance.harness.spec.effects import Effect
from fsdp_conformance.harness.spec.status import Alone

_LEAST_SHARE = 0.5
"""Of the cases that have a trigger, so many must fail for it to make a group."""


class Aspect(IntEnum):
    """Where two tell cases apart equally well, the earlier says more."""

    CIRCUMSTANCE = 0
    CAPABILITY = 1
    AREA = 2
    PROFILE = 3
    WORLD_SIZE = 4
    CLAUSE = 5


_BROAD = (Aspect.AREA, Aspect.PROFILE, Aspect.WORLD_SIZE)

Mark = tuple[Aspect, str]
Trigger = tuple[Mark, ...]
Group = list[CaseRecord]


def departures(case: CaseRecord) -> frozenset[Mark]:
    """How the case departs from plain training."""
    seen = [(Aspect.CIRCUMSTANCE, each) for each in case.circumstances]
    return frozenset([*seen, *((Aspect.CAPABILITY, each) for each in case.needs)])


def _marks(case: CaseRecord) -> frozenset[Mark]:
    place = {(Aspect.AREA, case.area), (Aspect.WORLD_SIZE, str(case.world_size))}
    return (
        departures(case) | place | {(Aspect.PROFILE, str(each)) for each in [case.profile] if each}
    )


def _clause(case: CaseRecord) -> str:
    return case.clause or case.id.partition("[")[0]


def _triggers(marks: Iterable[Mark]) -> list[Trigger]:
    """The simplest first."""
    ordered = sorted(marks)
    return [*combinations(ordered, 1), *combinations(ordered, 2)]


def _shared(group: Group) -> frozenset[Mark]:
    return frozenset.intersection(*map(_marks, group))


class _Index:
    """Counts the cases that have a trigger."""

    def __init__(self, cases: Sequence[CaseRecord]) -> None:
        self.size = len(cases)
        self._bits: defaultdict[Mark, int] = defaultdict(int)
        for number, case in enumerate(cases):
            for mark in (*_marks(case), (Aspect.CLAUSE, _clause(case))):
                self._bits[mark] |= 1 << number

    def count(self, trigger: Trigger) -> int:
        bits = (1 << self.size) - 1
        for mark in trigger:
            bits &= self._bits[mark]
        return bits.bit_count()


class Grouping:
    def __init__(self, passing: Sequence[CaseRecord]) -> None:
        self._passing = _Index(passing)

    def groups(self, failing: Sequence[CaseRecord]) -> list[Group]:
        after: defaultdict[str, Group] = defaultdict(list)
        raised: defaultdict[str, Group] = defaultdict(list)
        pools: defaultdict[Effect | None, Group] = defaultdict(list)
        for case in failing:
            if case.alone == Alone.PASSES:
                after[case.depends_on].append(case)
            elif case.effect == Effect.EXCEPTION and case.site:
                raised[case.site].append(case)
            else:  # Wrong numbers after a load are lost state only if nothing else explains them.
                silent = case.effect == Effect.LOST_STATE
                pools[Effect.WRONG_RESULT if silent else case.effect].append(case)
        found = list(raised.values())
        found += [each for pool in pools.values() for each in _join_kindred(self._cover(pool))]
        return [*self._join_alike(found), *after.values()]

    def _cover(self, pool: Group) -> Iterable[Group]:
        """Take away the cases of the best trigger, for as long as there is a good one."""
        while (trigger := self._best_trigger(pool)) is not None:
            yield [case for case in pool if _marks(case).issuperset(trigger)]
            pool = [case for case in pool if not _marks(case).issuperset(trigger)]
        yield from _by_clause(pool)

    def _best_trigger(self, pool: Group) -> Trigger | None:
        failing = _Index(pool)
        tried = {each for marks in set(map(_marks, pool)) for each in _triggers(marks)}
        # Only a failure without any departure shows that a fault needs none.
        plain = any(not departures(case) for case in pool)
        tried = tried | {()} if plain else {t for t in tried if t[0][0] <= Aspect.AREA}
        best, most = None, 1.0
        for trigger in sorted(tried, key=lambda each: (len(each), each)):
            hits = failing.count(trigger)
            share = hits / (hits + self._passing.count(trigger))
            if share >= _LEAST_SHARE and hits * share**2 > most:
                best, most = trigger, hits * share**2
        return best

    def _join_alike(self, groups: Sequence[Group]) -> Iterable[Group]:
        """One fault can have several effects. Groups with the very same trigger are one."""
        joined: dict[object, Group] = {}
        for group in groups:
            trigger = self._trigger(group)
            telling = any(aspect not in _BROAD for aspect, _ in trigger)
            joined.setdefault(trigger if telling else id(group), []).extend(group)
        return joined.values()

    def _trigger(self, group: Group) -> Trigger:
        """What the cases share and the fewest passing ones have, with a bias to the simple."""
        clauses = {(Aspect.CLAUSE, _clause(case)) for case in group}
        shared = _shared(group) | (clauses if len(clauses) == 1 else set())

        def cost(trigger: Trigger) -> float:
            vagueness = len(trigger) + sum(aspect >= Aspect.AREA for aspect, _ in trigger)
            return float((len(group) + self._passing.count(trigger)) * 1.5**vagueness)

        return min([(), *_triggers(shared)], key=cost)

    def describe(self, group: Group) -> str:
        """What the cases share, and how many of the passing ones do."""
        trigger, passing = self._trigger(group), self._passing.size
        if not trigger:  # In a part of a run, there may be nothing to tell them from.
            trigger = tuple(sorted(frozenset.intersection(*map(departures, group))))
        who = {1: "the case has", 2: "both cases have"}.get(
            len(group), f"all {len(group)} cases have"
        )
        if not trigger:
            raised = {case.site if case.effect == Effect.EXCEPTION else "" for case in group}
            if len(raised) == 1 and (site := raised.pop()):
                return f"{who} the same {site}"
            return "no option or kind of model sets it off"
        alike = self._passing.count(trigger)
        others = f"; of the {passing} that pass, {alike or 'none'} {'do' if alike > 1 else 'does'}"
        return f"{who} {' and '.join(map(_phrase, trigger))}{others * bool(passing)}"


def _by_clause(pool: Group) -> Iterable[Group]:
    clauses: defaultdict[str, Group] = defaultdict(list)
    for case in pool:
        clauses[_clause(case)].append(case)
    return clauses.values()


def _join_kindred(groups: Iterable[Group]) -> list[Group]:
    """Groups go together if they fail the same check with the same effect, and share a departure.

    A bound on bytes says so much by itself that it needs no departure. Wrong numbers do not.
    """
    joined: list[Group] = []
    for cases in groups:
        symptoms = {(case.effect, case.site) for case in cases}
        for group in joined:
            common = frozenset.intersection(*map(departures, [*group, *cases]))
            wastes = cases[0].effect == Effect.WASTE
            if (common or wastes) and any((case.effect, case.site) in symptoms for case in group):
                group += cases
                break
        else:
            joined.append(cases)
    return joined


def _phrase(mark: Mark) -> str:
    aspect, value = mark
    if aspect == Aspect.CIRCUMSTANCE:
        return {str(each): text for each, text in PHRASES.items()}.get(value, value)
    if aspect == Aspect.CAPABILITY:
        return f"a need for {value}"
    return f"the {aspect.name.lower().replace('_', ' ')} {value}"
