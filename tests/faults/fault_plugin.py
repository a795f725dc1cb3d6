"""A pytest plugin that runs each fault against the cases it aims at, all in one session."""

import os

import pytest
from planting import Patcher, aims

from fsdp_conformance.harness.plugin.case import Case
from fsdp_conformance.harness.spec.default_run import full_product_only


def pytest_generate_tests(metafunc):
    mark = metafunc.definition.get_closest_marker("fsdp_clause")
    mine = [aim for aim in aims() if aim.impl == os.environ["FSDP_FAULT_IMPL"]]
    if aimed := [aim for aim in mine if mark and aim.clause == mark.args[0].id]:
        ids = [f"@{aim.fault}@" for aim in aimed]
        metafunc.parametrize("planted", aimed, ids=ids, indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    chosen = {}
    for item in (each for each in items if isinstance(each, Case)):  # The ranks have none.
        callspec = getattr(item, "callspec", None)
        aim = callspec and callspec.params.get("planted")
        name = aim and item.case_id.replace(f"@{aim.fault}@-", "")
        if aim and aim.fits(name) and name not in full_product_only():
            chosen.setdefault(aim, item)
    items[:] = chosen.values()


@pytest.fixture(autouse=True)
def planted(request, monkeypatch):
    """Like every fixture of a case, this runs on the ranks."""
    request.param.plant(Patcher(monkeypatch))
