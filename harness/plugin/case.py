"""A case: the item that stands in pytest's process for one test at one world size."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import pytest

from fsdp_conformance.harness.adapter.capabilities import Capability
from fsdp_conformance.harness.report.scopes import profile_of
from fsdp_conformance.harness.spec.clauses import Clause, is_built_in
from fsdp_conformance.harness.spec.profiles import Profile
from fsdp_conformance.harness.spec.versions import has_profiles

_BORROWED = ("obj", "function", "cls", "module", "callspec", "fixturenames", "originalname")


class CaseFailed(Exception):
    """Carries the text of a failure that happened on the ranks."""


class _Hooks:
    """A file's hooks without pytest's log capture, which costs more than the rest of a case.

    Nothing is logged here during a case: the ranks' logs come with their output.
    """

    def __init__(self, plugins: pytest.PytestPluginManager, hooks: object) -> None:
        self._plugins = plugins
        foreign_conftests = getattr(hooks, "remove_mods", ())
        self._without = [*foreign_conftests, *filter(None, [plugins.get_plugin("logging-plugin")])]

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = hook = self._plugins.subset_hook_caller(name, self._without)
        return hook


class Case(pytest.Item):
    """It has the test's marks and keywords, but sets up no fixture: those run on the ranks."""

    def __init__(self, *, test: pytest.Function, size: int, spec: str, **kwargs: Any) -> None:
        base, _, parameters = test.name.partition("[")
        suffix = f"[{parameters[:-1]}-w{size}]" if parameters else f"[w{size}]"
        nodeid = f"{kwargs['parent'].nodeid}::{base}{suffix}"
        super().__init__(name=base + suffix, nodeid=nodeid, **kwargs)
        self.test = test
        self.size = size
        self.own_markers.extend(test.own_markers)
        self.keywords.update({mark.name: mark for mark in test.own_markers})
        mark = test.get_closest_marker("fsdp_clause")
        self.clause: Clause | None = mark.args[0].in_version(spec) if mark else None
        self._spec = spec
        self.case_id = self.clause.id + suffix if self.clause else self.nodeid
        """The same wherever the suite is installed."""
        if self.clause:
            self.extra_keyword_matches.add(self.case_id)
        self.run: Callable[[Case], None] | None = None

    def __getattr__(self, name: str) -> Any:
        # Other plugins and conftest hooks expect what a test function has.
        if name in _BORROWED:
            return getattr(self.test, name)
        raise AttributeError(name)

    @cached_property
    def needs(self) -> frozenset[Capability]:
        """What a case of the specification will ask for. Other tests tell only as they run."""
        if not (self.clause and is_built_in(self.test)):
            return frozenset()
        # Only now, since it imports torch.
        from fsdp_conformance.harness.adapter.requirements import asked_by

        parameters = self.test.callspec.params if hasattr(self.test, "callspec") else {}
        uses = self.clause.uses
        listed = [*self.clause.needs, *(uses(**parameters) if callable(uses) else uses)]
        return frozenset(map(Capability, listed)) | asked_by(parameters)

    @cached_property
    def profile(self) -> Profile | None:
        if not (self.clause and is_built_in(self.test) and has_profiles(self._spec)):
            return None
        return profile_of(self.clause.profile, self.needs)

    @cached_property
    def ihook(self) -> Any:
        return _Hooks(self.config.pluginmanager, self.session.gethookproxy(self.path))

    def runtest(self) -> None:
        assert self.run
        self.run(self)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if excinfo.errisinstance(pytest.xfail.Exception):
            # Its traceback has only the plugin's frames, whose sources pytest would parse.
            return excinfo.getrepr(style="value", chain=False)
        if not isinstance(excinfo.value, CaseFailed):
            return super().repr_failure(excinfo, style)
        shown = excinfo.getrepr(style="value", chain=False)
        # pytest's short summary repeats this line, and on CI it would repeat a longer text whole.
        if headline := shown.reprcrash:
            path, line, _ = self.reportinfo()
            headline.path, headline.lineno = str(path), (line or 0) + 1
            headline.message = str(excinfo.value).partition("\n")[0]
        return shown

    def reportinfo(self) -> tuple[os.PathLike[str] | str, int | None, str]:
        path, line, title = self.test.reportinfo()
        return path, line, title.removesuffix(self.test.name) + self.name
