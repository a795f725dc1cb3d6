"""The checkout's pytest set-up. The plugin itself loads through its entry point."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config.option, "fsdp_impl"):
        raise pytest.UsageError(
            "the plugin is not loaded: run `pip install -e .`, "
            "and under PYTEST_DISABLE_PLUGIN_AUTOLOAD pass `-p fsdp_conformance`"
        )
