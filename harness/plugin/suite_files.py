"""Import the suite's files under their installed names.

pytest would call them `suites.test_x` and put their parent on `sys.path`, where `suites` and
`models` would hide a vendor's own packages.
"""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from types import ModuleType

import pytest

from fsdp_conformance.harness.spec.clauses import SUITES


@functools.cache
def _home() -> Path:
    return Path(importlib.import_module(SUITES).__path__[0]).resolve()


def is_home(directory: Path) -> bool:
    return directory.name == "suites" and directory.resolve() == _home()


class SuiteModule(pytest.Module):
    def _getobj(self) -> ModuleType:
        return importlib.import_module(f"{SUITES}.{self.path.stem}")
