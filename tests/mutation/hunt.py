"""Run the suite on mutant after mutant, in one pytest session, until a case goes wrong."""

import functools
import json
import os
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import pytest
from _pytest.runner import runtestprotocol
from mutant_plugin import ORDER

from fsdp_conformance.harness.spec.status import RED, Status

_ARGUMENTS = (
    *("--pyargs", "fsdp_conformance.suites", "-c", os.devnull, "--noconftest"),
    *("-p", "mutant_plugin", "-p", "no:cacheprovider", "-qq", "--disable-warnings"),
    *("--fsdp-impl=tinyfsdp", "--fsdp-device=sim", "--fsdp-timeout=30"),
)
_FIRST = (
    *("train.gradient_mean", "stream.options", "precision.wire_dtypes", "memory.peaks"),
    *("train.used_by_some_ranks", "train.partly_frozen", "wrap.tied_parameters", "wrap.subgroup"),
    *("summon.in_backward_refused", "summon.writeback", "wrap.units_without_parameters"),
    *("train.checkpointing_options", "train.joint_backward", "accumulate.options"),
    *("train.dataclasses", "precision.casts_inputs", "precision.exact_gradients"),
    *("train.view_changed_in_place", "wrap.tied_across_units", "memory.frozen_layers"),
    *("train.unused_parameters_rest", "stream.training", "train.separate_backwards"),
)
"""Clauses that differ much from each other. Their order only saves time."""


class _Hunt:
    """A plugin that takes the place of pytest's loop over the cases."""

    def __init__(self, mutants, order, tell, statements):
        self._mutants, self._order, self._tell = mutants, order, tell
        self._statements = statements
        self._cases = {clause: [] for clause in _FIRST}
        self._kills = defaultdict(Counter)
        """By function, and for all under None: how many mutants each case has killed."""
        self._reached = functools.cache(self._reach)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        for case in reversed(session.items):  # A clause's later cases tend to ask for more.
            # Generated scenarios would lend the written clauses their power.
            if not case.case_id.startswith("generated."):
                self._cases.setdefault(case.clause.id, []).append(case)
        session.config.pluginmanager.unregister(name="fsdp-recorder")  # No verdict is wanted.
        capture = session.config.pluginmanager.get_plugin("capturemanager")
        for mutant in self._mutants:
            killer = self._killer(mutant)
            with capture.global_and_fixture_disabled():
                self._tell(mutant, killer)
        if self._statements is not None:
            self._statements |= {case.case_id: self._reached(case) for case in session.items}
        return True

    def _run(self, case, sources):
        self._order.write_text(json.dumps(sources))
        reports = runtestprotocol(case, log=False)
        case._report_sections.clear()
        return next(each.fsdp_case for each in reports if hasattr(each, "fsdp_case"))

    def _reach(self, case):
        """The statements that a case runs in the original, if it passes there."""
        notes = self._order.with_name("reached")
        notes.write_text("")
        record = self._run(case, {})
        if record["status"] in RED:
            pytest.exit(f"{case.case_id} goes wrong without a mutant: {record['message']}", 1)
        return set(notes.read_text().split()) if record["status"] == Status.PASSED else set()

    def _candidates(self, function, place):
        """The cases that run a statement: earlier killers, then one of each clause in turn."""

        def reaching(cases):
            return (case for case in cases if place in self._reached(case))

        for kills in (self._kills[function], self._kills[None]):
            yield from reaching(case for case, _ in kills.most_common())
        name = function.rpartition(".")[2]
        clauses = sorted(self._cases, key=lambda each: each.partition(".")[0] not in name)
        queues = [reaching(self._cases[clause]) for clause in clauses]
        while queues:
            queue = queues.pop(0)
            if case := next(queue, None):
                queues.append(queue)
                yield case

    def _killer(self, mutant):
        function, tried = mutant.name.partition(":")[0], set()
        for case in self._candidates(function, f"{mutant.module}:{mutant.line}"):
            if case not in tried:
                tried.add(case)
                record = self._run(case, {mutant.module: mutant.source})
                if record["status"] in RED:
                    self._kills[function][case] += 1
                    self._kills[None][case] += 1
                    return record
        return None


def hunt(mutants, tell, arguments=(), statements=None):
    """Call `tell` with each mutant and the record of the case that killed it, or None.

    If `statements` is given, it gets those that each case runs. Returns pytest's exit code.
    """
    with tempfile.TemporaryDirectory() as folder:
        order = Path(folder, "order")
        with mock.patch.dict(os.environ, {ORDER: str(order), "PYTEST_ADDOPTS": ""}):
            plugin = _Hunt(mutants, order, tell, statements)
            return pytest.main([*_ARGUMENTS, f"--rootdir={folder}", *arguments], plugins=[plugin])
