"""For `-p`: the commands' plugins, which PYTEST_DISABLE_PLUGIN_AUTOLOAD would leave out.

An option reaches xdist's workers and the ranks too. It must be the last `-p`.
"""

from __future__ import annotations

import pytest

_MODULES = {"fsdp_conformance": "fsdp_conformance.harness.plugin", "xdist": "xdist.plugin"}
"""By entry point."""


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    for name, module in _MODULES.items():
        # The user may load one too, under either name, and pytest refuses to have both.
        if not pluginmanager.has_plugin(module):
            pluginmanager.load_setuptools_entrypoints("pytest11", name)
            pluginmanager.set_blocked(module)
