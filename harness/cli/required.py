"""The cases that a whole run has, without running any."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from unittest import mock

import pytest

from fsdp_conformance.harness.cli import LOAD_PLUGINS
from fsdp_conformance.harness.cli.inner_run import NO_SETTINGS
from fsdp_conformance.harness.plugin.collection import Collection
from fsdp_conformance.harness.report.model import Report, ReportError
from fsdp_conformance.harness.report.selection import Required, Selection
from fsdp_conformance.harness.spec.clauses import SUITES

_NO_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": ""}


def required_in(report: Report) -> Required:
    """Those that the report's own release had."""
    return required_today(report).of_release(report)


def required_today(report: Report) -> Required:
    run = report.environment
    return _collect(report.spec_version, tuple(run.world_sizes), run.full_product, run.extended)


class _Catcher:
    found: Required | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[object]) -> None:
        collection = session.config.pluginmanager.get_plugin("fsdp-collection")
        assert isinstance(collection, Collection)
        clauses = {name: case.clause for name, case in collection.cases.items() if case.clause}
        collected: dict[str, tuple[str | None, int]] = {
            name: (each.id, collection.cases[name].size) for name, each in clauses.items()
        }
        catalogue = list(dict.fromkeys(each.id for each in clauses.values()))
        if not session.testsfailed:
            profiles = {name: c.profile for name, c in collection.cases.items() if c.profile}
            self.found = Required(clauses, Selection([], collected, catalogue, profiles=profiles))
        items.clear()


@functools.cache
def _collect(spec: str, sizes: tuple[int, ...], full_product: bool, extended: bool) -> Required:
    arguments = [
        *("--pyargs", SUITES, "--collect-only", "-c", os.devnull, "--noconftest"),
        *("-p", "no:cacheprovider", f"--fsdp-world-size={','.join(map(str, sizes))}"),
        f"--fsdp-spec={spec}",
        *["--fsdp-full-product"] * full_product,
        *["--fsdp-extended"] * extended,
        *LOAD_PLUGINS,
    ]
    catcher, output = _Catcher(), io.StringIO()
    with (
        mock.patch.dict(os.environ, NO_SETTINGS | _NO_PLUGINS),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        pytest.main(arguments, plugins=[catcher])
    if not catcher.found:
        raise ReportError(f"cannot list the cases of such a run: {output.getvalue().strip()}")
    return catcher.found
