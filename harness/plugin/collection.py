"""Turn the tests that take `fsdp_world` into cases, and choose which of them run."""

from __future__ import annotations

import difflib
import fnmatch
import sys
from collections.abc import Generator, Iterable
from typing import Any

import pytest

from fsdp_conformance.harness.plugin import suite_files
from fsdp_conformance.harness.plugin.basics import BASICS, rank_among_basics
from fsdp_conformance.harness.plugin.case import Case
from fsdp_conformance.harness.plugin.options import MOST_RANKS, Settings
from fsdp_conformance.harness.report.selection import Selection
from fsdp_conformance.harness.spec.clauses import Clause, area_order, catalogue
from fsdp_conformance.harness.spec.default_run import left_to_full_product

USAGE_ERROR = "fsdp_usage_error"
"""The key under which an xdist worker hands one to the controller."""
_NO_ASSERTIONS = (
    "Python runs without assertions, so a faulty library could pass: "
    "unset PYTHONOPTIMIZE, and leave out -O"
)


class Collection:
    """The plugin that does so."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.cases: dict[str, Case] = {}
        self._problems: list[str] = []
        self._left_out: set[str] = set()
        self._redundant = left_to_full_product(settings.spec, settings.full_product)
        self.chosen: list[Case] = []
        self.selection = Selection()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, Any]:
        report = yield
        report.result = [case for node in report.result for case in self._expand(node)]
        return report

    def _expand(self, node: pytest.Item | pytest.Collector) -> list[Any]:
        if not isinstance(node, pytest.Function):
            return [node]
        if "fsdp_world" not in node.fixturenames:
            if node.get_closest_marker("fsdp_clause"):
                self._problems.append(f"{node.nodeid} is a clause, so it must take fsdp_world")
            return [node]
        if suite_files.is_copy(folder := node.path.parent):
            # Its clauses would count as a user's own, and give no profile.
            self._problems.append(
                f"{folder} is not the installed suite: run that with `fsdp-conformance run`, "
                "or install this one with `pip install -e .`"
            )
        assert node.parent
        spec, mark = self._settings.spec, node.get_closest_marker("fsdp_clause")
        if mark and not self._has(mark.args[0]):
            self._left_out.add(mark.args[0].id)
            return []
        cases = [
            Case.from_parent(node.parent, test=node, size=size, spec=spec)
            for size in self._sizes(node)
        ]
        for case in cases:
            first = self.cases.setdefault(case.case_id, case)
            if (first.path, first.nodeid) != (case.path, case.nodeid):
                self._problems.append(f"{first.nodeid} and {case.nodeid} are both {case.case_id}")
        return [c for c in cases if c.case_id not in self._redundant or self._is_asked_for(c)]

    def _is_asked_for(self, case: Case) -> bool:
        """By one of its ids, by all of its parameters in -k, or as a failure under --lf."""
        config = case.config
        parameters = case.name.partition("[")[2].removesuffix(f"-w{case.size}]")
        failed = config.cache.get("cache/lastfailed", {}) if config.getoption("lf", False) else {}
        return (
            case.case_id in self._settings.clauses
            or any(each.endswith(f"::{case.name}") for each in config.args)
            or parameters in config.option.keyword
            or case.nodeid in failed
        )

    def _has(self, clause: Clause) -> bool:
        settings = self._settings
        return bool(clause.in_version(settings.spec)) and (settings.extended or not clause.extended)

    def _sizes(self, test: pytest.Function) -> Iterable[int]:
        mark = test.get_closest_marker("fsdp_world_size")
        exact, least = (mark.args, mark.kwargs.get("min", 1)) if mark else ((), 1)
        if not mark and (fixed := getattr(test.cls, "world_size", None)) is not None:
            exact = (test.instance.world_size if isinstance(fixed, property) else fixed,)
        if bad := [n for n in (*exact, least) if type(n) is not int or not 1 <= n <= MOST_RANKS]:
            self._problems.append(
                f"{test.nodeid}: a world size is a whole number from 1 to {MOST_RANKS}, "
                f"not {bad[0]!r}"
            )
            return ()
        return exact or [size for size in self._settings.world_sizes if size >= least] or [least]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        settings = self._settings
        if settings.clauses or settings.levels or settings.profiles:
            if not session.testsfailed:  # A file that failed to import explains a miss better.
                self._problems += map(self._no_match, filter(self._misses, settings.clauses))
            config.hook.pytest_deselected(items=[item for item in items if not self._wanted(item)])
            items[:] = filter(self._wanted, items)
        has_cases = any(isinstance(item, Case) for item in items)
        if not self._settings.impl and has_cases:
            self._problems.append(no_implementation("tests that take fsdp_world"))
        if sys.flags.optimize and (has_cases or self._settings.demanded):
            self._problems.insert(0, _NO_ASSERTIONS)
        if self._problems:
            items.clear()
            if not hasattr(config, "workeroutput"):
                raise pytest.UsageError(self._problems[0])
            config.workeroutput[USAGE_ERROR] = self._problems[0]
        # A change of world size means new ranks, so past the basics each size runs together.
        cases = iter(sorted((item for item in items if isinstance(item, Case)), key=_order))
        items[:] = [next(cases) if isinstance(item, Case) else item for item in items]

    def _wanted(self, item: pytest.Item) -> bool:
        if not (isinstance(item, Case) and item.clause):
            return False
        settings = self._settings
        return (
            (not settings.clauses or any(_selects(each, item) for each in settings.clauses))
            and (not settings.levels or item.clause.level in settings.levels)
            and (not settings.profiles or item.profile in settings.profiles)
        )

    def _misses(self, pattern: str) -> bool:
        return not any(_selects(pattern, case) for case in self.cases.values())

    def _no_match(self, pattern: str) -> str:
        if fnmatch.filter(self._left_out, pattern.partition("[")[0]):
            return f"--fsdp-clause: {pattern!r} needs --fsdp-extended, or a later --fsdp-spec."
        ids = sorted({case.clause.id for case in self.cases.values() if case.clause})
        areas = sorted({f"{each.partition('.')[0]}.*" for each in ids})
        close = difflib.get_close_matches(pattern, ids + areas, n=1)
        hint = f" Did you mean '{close[0]}'?" if close else ""
        known = f"Collected areas: {', '.join(areas)}" if areas else "No clause was collected"
        return f"--fsdp-clause: {pattern!r} matches no clause.{hint} {known}."

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.chosen = [item for item in session.items if isinstance(item, Case)]
        clauses = {case.case_id: case.clause.id for case in self.cases.values() if case.clause}
        self.selection = Selection(
            chosen=[case.case_id for case in self.chosen],
            collected={
                case.case_id: (clauses.get(case.case_id), case.size) for case in self.cases.values()
            },
            catalogue=[each.id for each in catalogue() if self._has(each)]
            if clauses and not session.testsfailed
            else [],
            broken=bool(session.testsfailed),
            profiles={name: case.profile for name, case in self.cases.items() if case.profile},
            left_out=sorted(self._left_out),
            redundant=self._redundant,
        )

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {})
        if USAGE_ERROR in output:
            raise pytest.UsageError(output[USAGE_ERROR])


def _order(case: Case) -> tuple[bool, int, int, int]:
    clause = case.clause.id if case.clause else ""
    place = rank_among_basics(clause)
    return place == len(BASICS), case.size, place, area_order(clause)


def _selects(pattern: str, case: Case) -> bool:
    return bool(
        case.clause and (pattern == case.case_id or fnmatch.fnmatchcase(case.clause.id, pattern))
    )


def no_implementation(who: str) -> str:
    from importlib.metadata import entry_points

    known = ", ".join(sorted(entry_points(group="fsdp_conformance.adapters").names))
    return (
        f"{who} need a library: pass --fsdp-impl or set fsdp_impl in the ini file. "
        f"Known ones: {known}; or give module:Class or file.py:Class."
    )
