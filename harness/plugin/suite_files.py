"""Collect the suite's files in one way, whatever the user's ini file and plugins say.

They are imported under their installed names. pytest would call them `suites.test_x` and put their
parent on `sys.path`, where `suites` and `models` would hide a vendor's own packages.
"""

from __future__ import annotations

import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest

from fsdp_conformance.harness.spec.clauses import SUITES
from fsdp_conformance.harness.spec.default_run import LISTS
from fsdp_conformance.harness.spec.warning_filters import without_errors


@functools.cache
def _home() -> Path:
    return Path(importlib.import_module(SUITES).__path__[0]).resolve()


def is_home(directory: Path) -> bool:
    return directory.name == "suites" and directory.resolve() == _home()


@functools.cache
def is_copy(directory: Path) -> bool:
    """Whether it is a checkout's, while the suite is installed from elsewhere."""
    return directory.name == "suites" and (directory / LISTS).is_file() and not is_home(directory)


def has_clauses(path: Path) -> bool:
    return path.match("test_*.py")


class SuiteModule(pytest.Module):
    @without_errors()
    def _getobj(self) -> ModuleType:
        if (name := f"{SUITES}.{self.path.stem}") not in sys.modules:
            pytest.register_assert_rewrite(name)
        return importlib.import_module(name)

    @without_errors()
    def collect(self) -> list[pytest.Item | pytest.Collector]:
        return list(super().collect())

    def funcnamefilter(self, name: str) -> bool:
        return name.startswith("test")

    def classnamefilter(self, name: str) -> bool:
        return name.startswith("Test")
